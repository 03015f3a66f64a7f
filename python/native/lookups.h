// The arguments and results of a lookup of many features. _native.pyi has the signatures.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "python/native/conversions.h"
#include "runtime/client/row_reader.h"

namespace blockmap::python {

using Ids = ArrayOf<const int64_t>;
using GivenFeature = std::tuple<int, Ids, std::optional<kernels::Pooling>, std::optional<Ids>,
                                int64_t, std::optional<int64_t>>;
using GivenIds = std::vector<std::pair<int, std::vector<Ids>>>;
// A feature, a matrix with a row for each of its bags, the first of its columns there, and how
// many those are.
template <typename... Access>
using GivenColumns =
    std::tuple<size_t, nb::ndarray<nb::ndim<2>, nb::device::cpu, Access...>, int64_t, int64_t>;

// The results point into the arguments.
std::vector<client::Feature> FeaturesOf(const std::vector<GivenFeature>& given);
std::vector<client::TableIds> TableIdsOf(const GivenIds& given);
std::vector<client::FeatureMatrix<std::byte>> OutputsOf(const std::vector<GivenColumns<>>& given);

void AddLookups(nb::module_& module);

}  // namespace blockmap::python

#include "python/native/lookups.h"

#include "base/status.h"

namespace blockmap::python {
namespace {

client::IdList ListOf(const Ids& ids) { return {ids.data(), ids.size()}; }

template <typename Byte, typename Given>
std::vector<client::FeatureMatrix<Byte>> MatricesOf(const std::vector<Given>& given) {
  std::vector<client::FeatureMatrix<Byte>> matrices;
  matrices.reserve(given.size());
  for (const auto& [feature, array, column, width] : given) {
    const auto columns = static_cast<int64_t>(array.shape(1));
    if (column < 0 || width < 0 || column + width > columns ||
        (array.size() > 0 && columns > 1 && array.stride(1) != 1)) {
      Check(BadInput("the columns of feature ", feature, " are not side by side in its matrix"));
    }
    const auto unit = static_cast<int64_t>(array.itemsize());
    matrices.push_back(
        {feature,
         static_cast<int64_t>(array.shape(0)),
         width * unit,
         {static_cast<Byte*>(array.data()) + column * unit, array.stride(0) * unit}});
  }
  return matrices;
}

nb::tuple GradientOf(const client::FeatureLookup& lookup,
                     const std::vector<GivenColumns<nb::ro>>& given, bool merges) {
  const auto gradients = MatricesOf<const std::byte>(given);
  absl::StatusOr<client::RowGradient> result;
  {
    const nb::gil_scoped_release unlocked;
    result = lookup.GradientOf(gradients, merges);
  }
  auto* const held = new client::RowGradient(Take(std::move(result)));
  const nb::capsule owner(
      held, [](void* each) noexcept { delete static_cast<client::RowGradient*>(each); });
  return nb::make_tuple(ViewOf<uint8_t>(std::as_bytes(std::span(held->ids)), owner),
                        ViewOf<uint8_t>(held->values, owner));
}

}  // namespace

std::vector<client::Feature> FeaturesOf(const std::vector<GivenFeature>& given) {
  std::vector<client::Feature> features;
  features.reserve(given.size());
  for (const auto& [variable, ids, pooling, bounds, bag_size, padding] : given) {
    features.push_back({variable, ListOf(ids), pooling, bounds ? ListOf(*bounds) : client::IdList(),
                        bag_size, padding});
  }
  return features;
}

std::vector<client::TableIds> TableIdsOf(const GivenIds& given) {
  std::vector<client::TableIds> tables;
  for (const auto& [variable, lists] : given) {
    tables.push_back({variable});
    for (const Ids& ids : lists) tables.back().lists.push_back(ListOf(ids));
  }
  return tables;
}

std::vector<client::FeatureMatrix<std::byte>> OutputsOf(const std::vector<GivenColumns<>>& given) {
  return MatricesOf<std::byte>(given);
}

void AddLookups(nb::module_& module) {
  nb::enum_<kernels::Pooling>(module, "Pooling")
      .value("sum", kernels::Pooling::kSum)
      .value("mean", kernels::Pooling::kMean)
      .value("mean_by_division", kernels::Pooling::kMeanByDivision);
  nb::class_<client::FeatureLookup>(module, "FeatureLookup").def("gradient", GradientOf);
}

}  // namespace blockmap::python

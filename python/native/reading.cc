// A model's values without a job: from a mapped export, or from read-only pservers.
#include <nanobind/stl/chrono.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "base/status.h"
#include "plan/endpoints.h"
#include "python/native/conversions.h"
#include "runtime/kernels/thread_pool.h"
#include "runtime/reading/mapped_export.h"
#include "runtime/serving/serving_client.h"

namespace blockmap::python {
namespace {

using serving::ServingClient;

template <typename Call>
auto WithoutGil(const Call& call) {
  const nb::gil_scoped_release unlocked;
  return call();
}

struct ExportStep {
  std::shared_ptr<const reading::Step> step;
};

std::optional<reading::ExportFile> OpenExport(const std::filesystem::path& path) {
  return Take(WithoutGil([&] { return reading::ExportFile::Open(path); }));
}

ExportStep StepOfExport(const reading::ExportFile& file, const ExportStep* loaded) {
  return {Take(WithoutGil(
      [&] { return reading::StepOf(file, loaded != nullptr ? loaded->step.get() : nullptr); }))};
}

// A hashed table's shape is that of a row.
nb::dict VariablesOfStep(const ExportStep& self) {
  nb::dict variables;
  for (const auto& [name, variable] : self.step->variables()) {
    const reading::Variable::Description& each = variable.description();
    variables[nb::cast(name)] =
        nb::make_tuple(std::string(DataTypeName(each.dtype)), each.shape, each.is_hashed);
  }
  return variables;
}

// The helpers live for one call, since a pool's threads would be missing after a fork.
void LookUpInStep(const ExportStep& self, const std::string& name,
                  const ArrayOf<const int64_t>& ids, const AnyArray& rows, bool is_exact,
                  int threads) {
  constexpr size_t kPartIds = 1024;
  constexpr int64_t kIdCost = 40;
  const reading::Variable& variable = *Take(self.step->Find(name));
  if (rows.nbytes() != ids.size() * variable.row_bytes())
    Check(BadInput("the rows have another size"));
  const std::span<const int64_t> all(ids.data(), ids.size());
  std::vector<absl::Status> results((all.size() + kPartIds - 1) / kPartIds);
  const auto look_up = [&, out = BytesOf(rows).data()](int64_t part, int /*thread*/) {
    const std::span rest = all.subspan(part * kPartIds);
    results[part] = variable.Lookup(rest.first(std::min(rest.size(), kPartIds)),
                                    out + part * kPartIds * variable.row_bytes(), is_exact);
  };
  WithoutGil([&] {
    kernels::ThreadPool(threads).ParallelFor(std::ssize(results), std::ssize(all) * kIdCost,
                                             look_up);
  });
  for (const absl::Status& result : results) Check(result);
}

nb::bytes KeysInStep(const ExportStep& self, const std::string& name) {
  const reading::Variable& variable = *Take(self.step->Find(name));
  std::vector<int64_t> keys;
  WithoutGil([&] {
    for (int64_t shard = 0; shard < Hashing::kShards; ++shard) {
      for (const int64_t code : variable.CodesIn(shard)) keys.push_back(KeyOfCode(code));
    }
  });
  return nb::bytes(keys.data(), keys.size() * sizeof(int64_t));
}

std::unique_ptr<ServingClient> ConnectToServing(
    const std::string& pservers, const std::optional<std::filesystem::path>& credentials,
    bool insecure, std::chrono::duration<double> timeout) {
  const JobOptions options = {
      .pservers = Take(ParseEndpoints(pservers)),
      .failure_timeout = std::chrono::ceil<std::chrono::milliseconds>(timeout),
      .credentials = credentials.value_or(""),
      .insecure = insecure};
  return Take(WithoutGil([&] { return ServingClient::Connect(options); }));
}

nb::dict VariablesOfClient(const ServingClient& self) {
  nb::dict variables;
  for (const Variable& each : self.map().variables) {
    const Shape shape(each.shape.begin() + (each.hashing ? 1 : 0), each.shape.end());
    variables[nb::cast(each.name)] = nb::make_tuple(each.dtype, shape, each.hashing.has_value());
  }
  return variables;
}

void LookUpOnPservers(ServingClient& self,
                      const std::vector<std::tuple<int, ArrayOf<const int64_t>, AnyArray>>& given) {
  std::vector<ServingClient::Lookup> lookups;
  lookups.reserve(given.size());
  for (const auto& [variable, ids, rows] : given)
    lookups.push_back({variable, {ids.data(), ids.size()}, BytesOf(rows)});
  Check(WithoutGil([&] { return self.LookUp(lookups); }));
}

}  // namespace

void AddReading(nb::module_& module) {
  module.def("open_export", OpenExport);
  nb::class_<reading::ExportFile>(module, "ExportFile")
      .def("tensors", [](const reading::ExportFile& self) { return TensorsOf(self.tensors); })
      .def("is_delta", [](const reading::ExportFile& self) { return self.notes.since.has_value(); })
      .def("step", StepOfExport, nb::arg("loaded").none());
  nb::class_<ExportStep>(module, "ExportStep")
      .def("number", [](const ExportStep& self) { return self.step->id().step; })
      .def("id", [](const ExportStep& self) { return self.step->id().id; })
      .def("variables", VariablesOfStep)
      .def("knows_unseen_keys",
           [](const ExportStep& self, const std::string& name) {
             return Take(self.step->Find(name))->description().unseen_keys.has_value();
           })
      .def("look_up", LookUpInStep)
      .def("keys", KeysInStep)
      .def("fold", [](const ExportStep& self) { WithoutGil([&] { self.step->Fold(); }); });
  module.def("connect_to_serving", ConnectToServing, nb::arg("pservers"),
             nb::arg("credentials").none(), nb::arg("insecure"), nb::arg("timeout"));
  nb::class_<ServingClient>(module, "ServingClient")
      .def("clone", &ServingClient::Clone)
      .def("variables", VariablesOfClient)
      .def("hold",
           [](ServingClient& self, const std::string& id) {
             const ServingClient::HeldStep held = Take(WithoutGil([&] { return self.Hold(id); }));
             return std::pair(held.id, held.number);
           })
      .def("release", [](ServingClient& self) { WithoutGil([&] { self.Release(); }); })
      .def("look_up", LookUpOnPservers)
      .def("read", [](ServingClient& self, int variable, const AnyArray& values) {
        Check(WithoutGil([&] { return self.Read(variable, BytesOf(values)); }));
      });
}

}  // namespace blockmap::python

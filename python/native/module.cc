// The extension `blockmap._native`. _native.pyi has the signatures.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "python/native/conversions.h"

namespace blockmap::python {
namespace {

nb::dict MapTensors(const std::filesystem::path& path) {
  return TensorsOf(Take(TensorFile::Open(path)));
}

}  // namespace

nb::dict TensorsOf(TensorFile tensors) {
  auto* const file = new TensorFile(std::move(tensors));
  const nb::capsule owner(file, [](void* held) noexcept { delete static_cast<TensorFile*>(held); });
  nb::dict by_name;
  for (const auto& [name, tensor] : file->tensors()) {
    by_name[nb::cast(name)] = nb::make_tuple(std::string(DataTypeName(tensor.dtype)), tensor.shape,
                                             ViewOf<const uint8_t>(tensor.bytes, owner));
  }
  return by_name;
}

}  // namespace blockmap::python

NB_MODULE(_native, module) {
  // A framework's tensors may keep a client alive until the interpreter is gone.
  nanobind::set_leak_warnings(false);
  module.def("map_tensors", blockmap::python::MapTensors);
  blockmap::python::AddClient(module);
  blockmap::python::AddHooks(module);
  blockmap::python::AddLaunchers(module);
  blockmap::python::AddLogQueue(module);
  blockmap::python::AddReading(module);
}

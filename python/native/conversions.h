// Errors and arrays, between C++ and Python. All of it needs the GIL.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdint>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "runtime/tensors/safetensors.h"

namespace blockmap::python {

namespace nb = nanobind;

// Raises blockmap.BadInput or blockmap.JobFailed, with the same message.
inline void Check(const absl::Status& status) {
  if (status.ok()) return;
  const nb::object type = nb::module_::import_("blockmap._errors")
                              .attr(absl::IsInvalidArgument(status) ? "BadInput" : "JobFailed");
  const nb::bytes message(status.message().data(), status.message().size());
  PyErr_SetObject(type.ptr(), message.attr("decode")("utf-8", "backslashreplace").ptr());
  throw nb::python_error();
}

template <typename T>
T Take(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

using AnyArray = nb::ndarray<nb::c_contig, nb::device::cpu>;
using AnyConstArray = nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>;
template <typename T>
using ArrayOf = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

inline std::span<std::byte> BytesOf(const AnyArray& array) {
  return {static_cast<std::byte*>(array.data()), array.nbytes()};
}
inline std::span<const std::byte> BytesOf(const AnyConstArray& array) {
  return {static_cast<const std::byte*>(array.data()), array.nbytes()};
}

// A NumPy array of uint8, or with `const uint8_t` a read-only one, that keeps `owner` alive.
template <typename Byte>
nb::object ViewOf(std::span<const std::byte> bytes, nb::handle owner) {
  auto* const data = reinterpret_cast<Byte*>(const_cast<std::byte*>(bytes.data()));
  return nb::ndarray<nb::numpy, Byte>(data, {bytes.size()}, owner).cast(nb::rv_policy::reference);
}

// By name: each tensor's type, its shape and a read-only view of its bytes.
nb::dict TensorsOf(TensorFile tensors);

void AddClient(nb::module_& module);
void AddHooks(nb::module_& module);
void AddLaunchers(nb::module_& module);
void AddLogQueue(nb::module_& module);
void AddReading(nb::module_& module);

}  // namespace blockmap::python

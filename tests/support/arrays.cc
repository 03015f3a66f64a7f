#include "tests/support/arrays.h"

#include <algorithm>
#include <random>

#include "base/log.h"
#include "runtime/executor/elements.h"
#include "runtime/tensors/safetensors.h"

namespace blockmap::test {

using proto::VarType;

Array RandomArray(const Shape& shape, unsigned seed) {
  std::mt19937 random(seed);
  Array array = {shape, std::vector<double>(ElementCount(shape).value_or(0))};
  for (double& value : array.values) value = static_cast<double>(random() % 2049) / 1024 - 1;
  return array;
}

Array IdColumn(const std::vector<double>& ids) {
  return {{std::ssize(ids), 1}, ids, VarType::INT64};
}

std::filesystem::path WriteArrays(const std::filesystem::path& path, const Arrays& arrays) {
  std::vector<TensorHeading> headings;
  for (const auto& [name, array] : arrays) {
    CHECK_EQ(ElementCount(array.shape).value_or(-1), std::ssize(array.values));
    headings.push_back({name, array.dtype, array.shape});
  }
  const auto source = [&](size_t index, int64_t offset, std::span<std::byte> to) {
    const Array& array = arrays.at(headings[index].name);
    return ConvertElements(VarType::FP64, &array.values[offset], array.dtype, to.data(),
                           std::ssize(to) / DataTypeBytes(array.dtype));
  };
  CHECK(WriteTensorFile(path, headings, source).ok());
  return path;
}

Arrays ReadArrays(const std::filesystem::path& path) {
  const TensorFile file = TensorFile::Open(path).value();
  Arrays arrays;
  for (const auto& [name, stored] : file.tensors()) {
    Tensor aligned;
    aligned.Resize(stored.dtype, stored.shape);
    std::ranges::copy(stored.bytes, aligned.data<std::byte>());
    Array& array = arrays[name];
    array = {stored.shape, std::vector<double>(aligned.elements()), stored.dtype};
    CHECK(ConvertElements(stored.dtype, aligned.data<void>(), VarType::FP64, array.values.data(),
                          aligned.elements())
              .ok());
  }
  return arrays;
}

}  // namespace blockmap::test

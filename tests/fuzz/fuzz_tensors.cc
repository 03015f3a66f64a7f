// A libFuzzer target: bytes are refused as safetensors and as one of Paddle's files, or give
// tensors that lie within them and are as large as their shapes.
#include "base/log.h"
#include "runtime/tensors/paddle_files.h"

namespace blockmap::test {
namespace {

void CheckWithin(const StoredTensor& tensor, std::span<const std::byte> file) {
  CHECK_EQ(*ElementCount(tensor.shape) * DataTypeBytes(tensor.dtype), std::ssize(tensor.bytes));
  const auto start = static_cast<size_t>(tensor.bytes.data() - file.data());
  CHECK(start <= file.size() && tensor.bytes.size() <= file.size() - start);
}

void Check(std::span<const std::byte> bytes) {
  if (const auto tensor = ParsePaddleTensor(bytes); tensor.ok()) CheckWithin(*tensor, bytes);
  const auto file =
      TensorFile::FromBytes({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
  if (!file.ok()) return;
  for (const auto& each : file->tensors()) CheckWithin(each.second, file->bytes());
}

}  // namespace
}  // namespace blockmap::test

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  blockmap::test::Check(std::as_bytes(std::span(data, size)));
  return 0;
}

// Tensors on disk, in the safetensors format.
#pragma once

#include <cstddef>
#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "transpiler/program/program.h"

namespace blockmap {

struct StoredTensor {
  DataType dtype = proto::VarType::FP32;
  Shape shape;
  std::span<const std::byte> bytes;  // Not always aligned for the type.
};

// A file mapped read-only, so that only the ranges that are used are read.
class TensorFile {
 public:
  static absl::StatusOr<TensorFile> Open(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return path_; }
  const std::map<std::string, StoredTensor>& tensors() const { return tensors_; }

 private:
  std::filesystem::path path_;
  std::shared_ptr<const std::byte> mapping_;
  std::map<std::string, StoredTensor> tensors_;
};

}  // namespace blockmap

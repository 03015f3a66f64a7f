// Tensors on disk, in the safetensors format.
#pragma once

#include <cstddef>
#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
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

struct TensorHeading {
  std::string name;
  DataType dtype = proto::VarType::FP32;
  Shape shape;
};

// Fills `values` with a range of the tensor at `index` in the list of headings.
using TensorSource = absl::FunctionRef<absl::Status(size_t index, int64_t offset_elements,
                                                    std::span<std::byte> values)>;

// Asks `source` for a few megabytes at a time, so no tensor need fit in memory. The file appears
// whole or not at all, and one that is there already stays until then.
absl::Status WriteTensorFile(const std::filesystem::path& path,
                             const std::vector<TensorHeading>& headings, TensorSource source);

// Whether two shapes differ at most by dimensions of 1, as [8] and [8, 1] do.
bool SameButForOnes(std::span<const int64_t> a, std::span<const int64_t> b);

// "'a', 'b', 'c' and 12 more", for a message on the names in a file.
std::string QuoteSome(std::span<const std::string> names);

}  // namespace blockmap

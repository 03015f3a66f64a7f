// Tensors on disk, in the safetensors format.
#pragma once

#include <cstddef>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "plan/program/program.h"
#include "runtime/tensors/file_system.h"

namespace blockmap {

struct StoredTensor {
  DataType dtype = proto::VarType::FP32;  // RAW if Open met a type that blockmap does not know.
  Shape shape;
  std::span<const std::byte> bytes;  // Not always aligned for the type.
};

// Tensors whose bytes are mapped read-only, so that only the ranges that are used are read. Copies
// share them.
class TensorFile {
 public:
  static constexpr int64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.

  static absl::StatusOr<TensorFile> Open(const std::filesystem::path& path);
  static absl::StatusOr<TensorFile> FromBytes(std::string bytes,
                                              int64_t max_header_bytes = kMaxHeaderBytes);
  // `owner` keeps `bytes` alive.
  static absl::StatusOr<TensorFile> FromMemory(std::span<const std::byte> bytes,
                                               std::shared_ptr<const void> owner,
                                               int64_t max_header_bytes = kMaxHeaderBytes);
  // Those of `names` that the folder of Paddle's save_persistables has. In paddle_files.cc.
  static absl::StatusOr<TensorFile> OpenPaddleFolder(const std::filesystem::path& folder,
                                                     std::span<const std::string> names);

  const std::filesystem::path& path() const { return path_; }
  const std::map<std::string, StoredTensor>& tensors() const { return tensors_; }
  // These two are empty for a folder. The notes are an entry of the format's metadata.
  std::span<const std::byte> bytes() const { return bytes_; }
  const std::string& notes() const { return notes_; }
  // What keeps the bytes of the tensors alive.
  const std::vector<std::shared_ptr<const void>>& memory() const { return memory_; }

 private:
  absl::Status Parse(int64_t max_header_bytes);

  std::filesystem::path path_;
  std::vector<std::shared_ptr<const void>> memory_;
  std::span<const std::byte> bytes_;
  std::map<std::string, StoredTensor> tensors_;
  std::string notes_;
};

struct TensorHeading {
  std::string name;
  DataType dtype = proto::VarType::FP32;
  Shape shape;
};

struct TensorLayout {
  std::string header;              // All that comes before the values.
  std::vector<size_t> order;       // The headings' indexes, as their values follow.
  std::vector<int64_t> positions;  // By heading: where in the file its values start.
  int64_t bytes = 0;               // Of the whole file.
};

// `notes` must be UTF-8. With an `aligned` tensor the file is one for other programs to map: that
// tensor starts on a cache line if it can, and the metadata has the `format` that some demand.
absl::StatusOr<TensorLayout> LayOutTensors(const std::vector<TensorHeading>& headings,
                                           const std::string& notes = "",
                                           std::optional<size_t> aligned = std::nullopt);

// A whole file, in memory.
absl::StatusOr<std::string> TensorFileBytes(const std::map<std::string, StoredTensor>& tensors,
                                            const std::string& notes);

// Fills `values` with a range of the tensor at `index` in the list of headings.
using TensorSource = absl::FunctionRef<absl::Status(size_t index, int64_t offset_elements,
                                                    std::span<std::byte> values)>;

// Asks `source` for a few megabytes at a time, so no tensor need fit in memory.
absl::Status WriteTensorValues(const TensorHeading& heading, size_t index, TensorSource source,
                               WritableFile& file);

// The file appears whole or not at all, and one that is there already stays until then.
absl::Status WriteTensorFile(const std::filesystem::path& path,
                             const std::vector<TensorHeading>& headings, TensorSource source,
                             const std::string& notes = "",
                             std::optional<size_t> aligned = std::nullopt);

// Whether two shapes differ at most by dimensions of 1, as [8] and [8, 1] do.
bool SameButForOnes(std::span<const int64_t> a, std::span<const int64_t> b);

// "'a', 'b', 'c' and 12 more", for a message on the names in a file.
std::string QuoteSome(std::span<const std::string> names);

}  // namespace blockmap

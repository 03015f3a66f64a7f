// Reads ranges of a checkpoint's variables, whatever layout saved them.
#pragma once

#include <filesystem>
#include <list>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "base/files.h"
#include "runtime/checkpoint/manifest.h"
#include "runtime/tensors/safetensors.h"

namespace blockmap::checkpoint {

// In this file damage is kDataLoss, and a message speaks of the checkpoint as "it".

// Checks the manifest alone.
absl::StatusOr<Manifest> ReadManifest(const std::filesystem::path& checkpoint);

// Opens its files, if the limit on those allows, so that a long read outlasts a running job's
// removal of the checkpoint.
void HoldFiles(const std::filesystem::path& checkpoint, Manifest& manifest);

// "the checkpoint 'run/checkpoints/step-5' is damaged: ...".
absl::Status NamingCheckpoint(const std::filesystem::path& checkpoint, const absl::Status& status);

// Reads only the chunks that hold what is asked for, and checks each. For one thread.
class Reader {
 public:
  using RowVisitor = absl::FunctionRef<void(int64_t row, std::span<const std::byte> values)>;

  // `manifest` must outlive it.
  Reader(std::filesystem::path checkpoint, const Manifest& manifest);

  // The range must lie within the tensor. The values are those after all its changes.
  absl::Status Read(const SavedTensor& tensor, int64_t offset_elements, std::span<std::byte> out);
  // Visits the rows that one of the tensor's changes has, from `first_row` to before `end_row`.
  absl::Status ReadChange(const SavedTensor& tensor, const Change& change, int64_t first_row,
                          int64_t end_row, RowVisitor visit);
  // Likewise within the file.
  absl::Status ReadBytes(int file, int64_t position, std::span<std::byte> out);
  // A whole file, such as a trainer's.
  absl::StatusOr<TensorFile> ReadTensors(int file);
  absl::Status CheckFile(int file);

 private:
  struct Chunk {
    int file = kNoFile;
    int64_t number = 0;
    std::vector<std::byte> bytes;
  };
  // The ids before `index` in a change are below `row`.
  struct Cursor {
    int64_t row = 0;
    int64_t index = 0;
  };

  absl::Status Open(int file);
  absl::Status ReadChunk(int file, int64_t chunk, std::span<std::byte> out);
  absl::StatusOr<const std::byte*> CachedChunk(int file, int64_t chunk, int64_t size);
  absl::Status ReadPieces(const SavedTensor& tensor, int64_t offset_elements,
                          std::span<std::byte> out);
  absl::StatusOr<int64_t> FindFirstId(const Change& change, int64_t row);

  const std::filesystem::path checkpoint_;
  const Manifest& manifest_;
  int file_ = kNoFile;
  std::shared_ptr<const FileDescriptor> descriptor_;
  size_t max_chunks_ = 1;
  std::list<Chunk> chunks_;  // Those of which only a part was wanted, the latest first.
  std::map<const Change*, Cursor> cursors_;
};

}  // namespace blockmap::checkpoint

// Reads ranges of a checkpoint's variables, whatever layout saved them.
#pragma once

#include <filesystem>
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

// "the checkpoint 'run/checkpoints/step-5' is damaged: ...".
absl::Status NamingCheckpoint(const std::filesystem::path& checkpoint, const absl::Status& status);

// Reads only the chunks that hold what is asked for, and checks each. For one thread.
class Reader {
 public:
  // `manifest` must outlive it.
  Reader(std::filesystem::path checkpoint, const Manifest& manifest)
      : checkpoint_(std::move(checkpoint)), manifest_(manifest) {}

  // The range must lie within the tensor.
  absl::Status Read(const SavedTensor& tensor, int64_t offset_elements, std::span<std::byte> out);
  // Likewise within the file.
  absl::Status ReadBytes(int file, int64_t position, std::span<std::byte> out);
  // A whole file, such as a trainer's.
  absl::StatusOr<TensorFile> ReadTensors(int file);
  absl::Status CheckFile(int file);

 private:
  absl::Status Open(int file);
  absl::Status ReadChunk(int64_t chunk, std::span<std::byte> out) const;

  const std::filesystem::path checkpoint_;
  const Manifest& manifest_;
  int file_ = kNoFile;
  std::optional<FileDescriptor> descriptor_;
  int64_t cached_chunk_ = -1;  // The last of which only a part was wanted.
  std::vector<std::byte> cache_;
};

}  // namespace blockmap::checkpoint

// A file of a checkpoint, as it is written.
#pragma once

#include <algorithm>
#include <memory>
#include <utility>

#include "base/hash.h"
#include "base/status.h"
#include "runtime/checkpoint/manifest.h"
#include "runtime/tensors/file_system.h"

namespace blockmap::checkpoint {

// Gathers whole chunks, and hashes each while it is in cache.
class ChunkedFile {
 public:
  ChunkedFile(std::unique_ptr<WritableFile> file, std::string name)
      : file_(std::move(file)), saved_{std::move(name)} {}

  // `fill` is given how many of the `bytes` are done, and room for the next.
  absl::Status Add(int64_t bytes,
                   absl::FunctionRef<absl::Status(int64_t done, std::span<std::byte>)> fill) {
    for (int64_t done = 0; done < bytes;) {
      const int64_t size = std::min(bytes - done, kChunkBytes - used_);
      if (std::ssize(chunk_) < used_ + size) chunk_.resize(used_ + size);
      RETURN_IF_ERROR(fill(done, std::span(chunk_).subspan(used_, size)));
      done += size;
      if ((used_ += size) == kChunkBytes) RETURN_IF_ERROR(WriteChunk());
    }
    return absl::OkStatus();
  }

  absl::Status Add(std::span<const std::byte> bytes) {
    return Add(std::ssize(bytes), [&](int64_t done, std::span<std::byte> room) {
      std::copy_n(&bytes[done], room.size(), room.data());
      return absl::OkStatus();
    });
  }

  absl::StatusOr<SavedFile> Close() {
    if (used_ > 0) RETURN_IF_ERROR(WriteChunk());
    RETURN_IF_ERROR(file_->Close(/*sync=*/true));
    return saved_;
  }

 private:
  absl::Status WriteChunk() {
    const std::span<const std::byte> bytes = std::span(chunk_).first(std::exchange(used_, 0));
    saved_.bytes += std::ssize(bytes);
    saved_.checksums.push_back(
        StableHash({reinterpret_cast<const char*>(bytes.data()), bytes.size()}));
    return file_->Write(bytes);
  }

  std::unique_ptr<WritableFile> file_;
  SavedFile saved_;
  std::vector<std::byte> chunk_;
  int64_t used_ = 0;
};

}  // namespace blockmap::checkpoint

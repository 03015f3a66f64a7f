// Large buffers, private or shared with other processes of this host.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "base/files.h"

namespace blockmap {

int64_t PageBytes();

// Gives back the whole pages of a part of a private mapping, whose values are no longer needed.
void ReleasePages(std::span<std::byte> memory);

// Tells one shareable memory from another, in every process. It is 0 for the descriptor -1.
uint64_t IdentityOfMemory(int descriptor);

// Whole pages that show a file from `offset` on.
struct FilePages {
  std::span<std::byte> pages;
  int descriptor = -1;
  int64_t offset = 0;
};

// Starts as zeros, and takes memory only where it is touched.
class Mapping {
 public:
  enum class Access { kRead, kWrite };

  static absl::StatusOr<Mapping> Private(int64_t bytes);
  // It has no name in any file system, so a kill leaves nothing and /dev/shm's size is no limit.
  // `spare_bytes` follow, which are mostly never touched and do not count as tensors.
  static absl::StatusOr<Mapping> Shareable(int64_t bytes, int64_t spare_bytes = 0);
  // The start of what another process made with Shareable.
  static absl::StatusOr<Mapping> OfPeer(int descriptor, int64_t bytes, Access access);

  std::byte* data() const { return pages_.get(); }
  std::span<std::byte> bytes() const { return {data(), data() + pages_.get_deleter().bytes}; }
  // -1 unless it is shareable.
  int descriptor() const { return file_ ? file_->get() : -1; }

  // Replaces whole pages by a view of a file's. A page that is written becomes this process's own.
  absl::Status Overlay(int64_t offset, int descriptor, int64_t file_offset, int64_t bytes,
                       Access access) const;
  // Replaces all pages by those of a file that is as large, which writes then reach.
  absl::Status Share(int descriptor) const;

 private:
  struct Unmap {
    void operator()(std::byte* pages) const;
    int64_t bytes;
    int64_t counted_bytes;
  };

  static absl::StatusOr<Mapping> Map(int64_t bytes, int protection, int descriptor,
                                     int64_t counted_bytes);

  std::unique_ptr<std::byte, Unmap> pages_{nullptr, Unmap{0, 0}};
  std::unique_ptr<FileDescriptor> file_;
};

}  // namespace blockmap

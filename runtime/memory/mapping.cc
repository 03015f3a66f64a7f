#include "runtime/memory/mapping.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "base/status.h"
#include "base/text.h"
#include "runtime/memory/usage.h"

namespace blockmap {
namespace {

absl::Status CannotMap(int64_t bytes) {
  const int error = errno;
  return absl::ResourceExhaustedError(
      absl::StrCat("cannot get ", BytesText(bytes), " of memory: ", std::strerror(error)));
}

}  // namespace

int64_t PageBytes() { return sysconf(_SC_PAGESIZE); }

uint64_t IdentityOfMemory(int descriptor) {
  struct stat facts {};
  return fstat(descriptor, &facts) == 0 ? facts.st_ino : 0;
}

void ReleasePages(std::span<std::byte> memory) {
  const size_t page = PageBytes();
  void* start = memory.data();
  size_t bytes = memory.size();
  if (std::align(page, page, start, bytes) != nullptr) {
    madvise(start, bytes / page * page, MADV_DONTNEED);
  }
}

void Mapping::Unmap::operator()(std::byte* pages) const {
  munmap(pages, std::max<int64_t>(bytes, 1));
  CountTensorBytes(-counted_bytes);
}

absl::StatusOr<Mapping> Mapping::Map(int64_t bytes, int protection, int descriptor,
                                     int64_t counted_bytes) {
  const int flags = descriptor < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
  void* pages = mmap(nullptr, std::max<int64_t>(bytes, 1), protection, flags, descriptor, 0);
  if (pages == MAP_FAILED) return CannotMap(bytes);
  madvise(pages, bytes, MADV_HUGEPAGE);
  CountTensorBytes(counted_bytes);
  Mapping mapping;
  mapping.pages_ = {static_cast<std::byte*>(pages), Unmap{bytes, counted_bytes}};
  return mapping;
}

absl::StatusOr<Mapping> Mapping::Private(int64_t bytes) {
  return Map(bytes, PROT_READ | PROT_WRITE, -1, bytes);
}

absl::StatusOr<Mapping> Mapping::Shareable(int64_t bytes, int64_t spare_bytes) {
  const int64_t all = bytes + spare_bytes;
  auto file =
      std::make_unique<FileDescriptor>(memfd_create("blockmap", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (file->get() < 0 || ftruncate(file->get(), all) != 0 ||
      fcntl(file->get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return CannotMap(bytes);
  }
  ASSIGN_OR_RETURN(Mapping mapping, Map(all, PROT_READ | PROT_WRITE, file->get(), bytes));
  mapping.file_ = std::move(file);
  return mapping;
}

absl::StatusOr<Mapping> Mapping::OfPeer(int descriptor, int64_t bytes, Access access) {
  // Reading past the end of a file is a fatal signal, so it must be long enough and stay so.
  struct stat facts {};
  const int seals = fcntl(descriptor, F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstat(descriptor, &facts) != 0 ||
      facts.st_size < bytes) {
    return BadInput("the shared memory is not a sealed file of ", BytesText(bytes));
  }
  return Map(bytes, access == Access::kWrite ? PROT_READ | PROT_WRITE : PROT_READ, descriptor, 0);
}

absl::Status Mapping::Share(int descriptor) const {
  const void* pages = mmap(data(), std::max<size_t>(bytes().size(), 1), PROT_READ | PROT_WRITE,
                           MAP_SHARED | MAP_FIXED, descriptor, 0);
  return pages == MAP_FAILED ? CannotMap(std::ssize(bytes())) : absl::OkStatus();
}

absl::Status Mapping::Overlay(int64_t offset, int descriptor, int64_t file_offset, int64_t bytes,
                              Access access) const {
  const bool writes = access == Access::kWrite;
  const void* pages =
      mmap(data() + offset, bytes, writes ? PROT_READ | PROT_WRITE : PROT_READ,
           (writes ? MAP_PRIVATE : MAP_SHARED) | MAP_FIXED, descriptor, file_offset);
  return pages == MAP_FAILED ? CannotMap(bytes) : absl::OkStatus();
}

}  // namespace blockmap

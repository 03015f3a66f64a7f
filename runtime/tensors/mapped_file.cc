#include "runtime/tensors/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "absl/algorithm/container.h"
#include "base/files.h"
#include "base/status.h"
#include "base/text.h"

namespace blockmap {
namespace {

// Smaller files are read, since a folder may have more than a process may map.
constexpr size_t kMinMappedBytes = size_t{64} << 10;
constexpr size_t kCopiedBytes = size_t{4} << 20;

}  // namespace

absl::StatusOr<MappedFile> MapFile(const std::filesystem::path& path, absl::string_view wanted) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const FileDescriptor descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat facts {};
  if (descriptor.get() < 0 || fstat(descriptor.get(), &facts) != 0) {
    return FileError("read", path, errno);
  }
  if (!S_ISREG(facts.st_mode)) {
    return BadInput("cannot read ", Quote(path.string()), ": it is a folder, pipe or device; give ",
                    wanted);
  }
  const auto size = static_cast<size_t>(facts.st_size);
  if (size < kMinMappedBytes) {
    ASSIGN_OR_RETURN(std::string text, ReadFileStart(path, facts.st_size));
    const auto kept = std::make_shared<const std::string>(std::move(text));
    return MappedFile{kept, std::as_bytes(std::span(*kept))};
  }
  void* address = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor.get(), 0);
  if (address == MAP_FAILED) return FileError("map", path, errno);
  return MappedFile{{address, [size](void* pages) { munmap(pages, size); }},
                    {static_cast<const std::byte*>(address), size}};
}

void AskForHugePages(std::span<const std::byte> memory) {
  const size_t head = reinterpret_cast<uintptr_t>(memory.data()) % sysconf(_SC_PAGESIZE);
  madvise(const_cast<std::byte*>(memory.data()) - head, head + memory.size(), MADV_HUGEPAGE);
}

void CopyAndForget(std::span<const std::byte> mapped, std::byte* out) {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const bool is_mapped = mapped.size() >= kMinMappedBytes;
  for (size_t done = 0; done < mapped.size(); done += kCopiedBytes) {
    const std::span part = mapped.subspan(done, std::min(kCopiedBytes, mapped.size() - done));
    absl::c_copy(part, out + done);
    const size_t head = reinterpret_cast<uintptr_t>(part.data()) % page;
    if (is_mapped) {
      madvise(const_cast<std::byte*>(part.data()) - head, head + part.size(), MADV_DONTNEED);
    }
  }
}

}  // namespace blockmap

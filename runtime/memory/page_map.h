// Tells which pages of a private mapping of a file the process has written to. The kernel gives it
// a copy of each such page, whether a store or a system call wrote it, and /proc shows the copies.
#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>
#include <span>
#include <vector>

#include "base/files.h"

namespace blockmap {

class PageMap {
 public:
  // Tries it on a few pages first. Nothing if the kernel does not tell, as under gVisor.
  static std::optional<PageMap> Open(const std::filesystem::path& path = "/proc/self/pagemap");

  // The runs of `pages` that no longer show the file. Those that cannot be looked up count too.
  std::vector<std::span<std::byte>> Copies(std::span<std::byte> pages) const;

 private:
  explicit PageMap(FileDescriptor file) : file_(std::move(file)) {}

  bool TellsTheTruth() const;

  FileDescriptor file_;
};

}  // namespace blockmap

// Lets a command learn that it can write its outputs, and still leave nothing if it is refused.
#pragma once

#include <filesystem>
#include <vector>

#include "absl/status/status.h"

namespace blockmap {

// Neither of these changes anything. The folder's parents may be missing, but not the file's.
absl::Status CheckCanWriteFolder(const std::filesystem::path& path);
absl::Status CheckCanWriteFile(const std::filesystem::path& path);

// Creates folders, and when it goes removes those of them that are still empty.
class NewFolders {
 public:
  NewFolders() = default;
  NewFolders(NewFolders&&) = default;
  ~NewFolders();

  // With its parents, unless it is there.
  absl::Status Create(const std::filesystem::path& path);

 private:
  std::vector<std::filesystem::path> created_;  // Each after its parent.
};

}  // namespace blockmap

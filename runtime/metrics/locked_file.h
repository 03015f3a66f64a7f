// A file that several processes of a job take short turns at changing.
#pragma once

#include <chrono>
#include <filesystem>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "base/files.h"

namespace blockmap {

// The turn lasts as long as this does. Where the file system has no flock, the turn is a folder
// `<file>.lock`, since making a folder succeeds for only one process even across hosts.
class LockedFile {
 public:
  // Makes the file if it is absent. A process that is killed leaves its folder, so one that has
  // stayed for `longest_turn` is removed.
  static absl::StatusOr<std::unique_ptr<LockedFile>> Open(
      const std::filesystem::path& path,
      std::chrono::milliseconds longest_turn = std::chrono::seconds(5));
  LockedFile(const LockedFile&) = delete;
  LockedFile& operator=(const LockedFile&) = delete;
  ~LockedFile();

  int descriptor() const { return file_->get(); }

 private:
  LockedFile() = default;

  std::optional<FileDescriptor> file_;
  std::filesystem::path lock_folder_;  // Empty with flock.
};

}  // namespace blockmap

// Keeps a second job out of a folder, and leaves no trace of having done so.
#pragma once

#include <filesystem>
#include <utility>

#include "absl/status/statusor.h"
#include "base/files.h"
#include "base/output_paths.h"

namespace blockmap::launcher {

// One name for `train --out` and `launch --log-dir`, which keep files of the same names.
inline constexpr const char* kJobLockFile = ".blockmap-run-lock";

class FolderLock {
 public:
  // Creates the file and its folder if need be. Gives `if_taken` if another job has the lock.
  static absl::StatusOr<FolderLock> Take(const std::filesystem::path& lock_file,
                                         const absl::Status& if_taken);
  // Creates nothing.
  static absl::Status CheckIsFree(const std::filesystem::path& lock_file,
                                  const absl::Status& if_taken);

  FolderLock(FolderLock&& other) noexcept;
  // Removes the file if it was created for this, and then the new folders that are empty.
  ~FolderLock();

 private:
  FolderLock(NewFolders folders, FileDescriptor lock, std::filesystem::path new_file)
      : folders_(std::move(folders)), lock_(std::move(lock)), new_file_(std::move(new_file)) {}

  NewFolders folders_;  // Goes after the lock, since NFS keeps a name for a file that is open.
  FileDescriptor lock_;
  std::filesystem::path new_file_;
};

}  // namespace blockmap::launcher

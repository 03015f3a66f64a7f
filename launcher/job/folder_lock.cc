#include "launcher/job/folder_lock.h"

#include <unistd.h>

#include "base/exists.h"
#include "base/status.h"
#include "runtime/checkpoint/job_lock.h"

namespace blockmap::launcher {

namespace fs = std::filesystem;

absl::StatusOr<FolderLock> FolderLock::Take(const fs::path& lock_file,
                                            const absl::Status& if_taken) {
  NewFolders folders;
  RETURN_IF_ERROR(folders.Create(lock_file.parent_path()));
  const bool is_new = !Exists(lock_file);
  ASSIGN_OR_RETURN(FileDescriptor lock, LockForJob(lock_file, if_taken));
  return FolderLock(std::move(folders), std::move(lock), is_new ? lock_file : fs::path());
}

absl::Status FolderLock::CheckIsFree(const fs::path& lock_file, const absl::Status& if_taken) {
  return Exists(lock_file) ? LockForJob(lock_file, if_taken).status() : absl::OkStatus();
}

FolderLock::FolderLock(FolderLock&& other) noexcept
    : folders_(std::move(other.folders_)),
      lock_(std::move(other.lock_)),
      new_file_(std::exchange(other.new_file_, {})) {}

FolderLock::~FolderLock() {
  if (!new_file_.empty()) unlink(new_file_.c_str());
}

}  // namespace blockmap::launcher

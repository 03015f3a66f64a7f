#include "launcher/folder_lock.h"

#include <sys/stat.h>
#include <unistd.h>

#include "runtime/checkpoint/job_lock.h"
#include "transpiler/base/status.h"

namespace blockmap::launcher {
namespace {

namespace fs = std::filesystem;

bool Exists(const fs::path& path) {
  std::error_code absent;
  return fs::exists(path, absent);
}

bool IsNamed(const FileDescriptor& file, const fs::path& path) {
  struct stat opened {};
  struct stat named {};
  return fstat(file.get(), &opened) == 0 && lstat(path.c_str(), &named) == 0 &&
         opened.st_ino == named.st_ino;
}

}  // namespace

absl::StatusOr<FolderLock> FolderLock::Take(const fs::path& lock_file,
                                            const absl::Status& if_taken) {
  NewFolders folders;
  RETURN_IF_ERROR(folders.Create(lock_file.parent_path()));
  const bool is_new = !Exists(lock_file);
  ASSIGN_OR_RETURN(FileDescriptor lock, LockForJob(lock_file, if_taken));
  // A job that still ran when the file was opened has removed it since.
  if (!IsNamed(lock, lock_file)) return if_taken;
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

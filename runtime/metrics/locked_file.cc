#include "runtime/metrics/locked_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <thread>

#include "base/status.h"

namespace blockmap {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

// The folder's time only tells one holder from the next, since it is by another host's clock.
absl::Status MakeLockFolder(const fs::path& folder, std::chrono::milliseconds longest_turn) {
  fs::file_time_type holder;
  Clock::time_point since = Clock::now();
  while (mkdir(folder.c_str(), 0777) != 0) {
    if (errno != EEXIST) return FileError("create the folder", folder, errno);
    std::error_code gone;
    if (const fs::file_time_type made = fs::last_write_time(folder, gone); made != holder) {
      holder = made;
      since = Clock::now();
    } else if (Clock::now() - since >= longest_turn) {
      if (rmdir(folder.c_str()) != 0 && errno != ENOENT) return FileError("remove", folder, errno);
      since = Clock::now();
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return absl::OkStatus();
}

bool IsStillNamed(int descriptor, const fs::path& path) {
  struct stat opened {};
  struct stat named {};
  return fstat(descriptor, &opened) == 0 && stat(path.c_str(), &named) == 0 &&
         named.st_ino == opened.st_ino;
}

}  // namespace

absl::StatusOr<std::unique_ptr<LockedFile>> LockedFile::Open(
    const fs::path& path, std::chrono::milliseconds longest_turn) {
  std::unique_ptr<LockedFile> locked(new LockedFile);
  // The file is opened again if the writer before has replaced it, and after the folder is made,
  // since a network file system shows others' writes only to those who open a file after them.
  while (true) {
    const int file =
        locked->file_.emplace(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666)).get();
    if (file < 0) return FileError("write", path, errno);
    if (!locked->lock_folder_.empty()) return locked;
    if (flock(file, LOCK_EX) == 0) {
      if (IsStillNamed(file, path)) return locked;
    } else if (errno != EINTR) {
      const fs::path folder = path.string() + ".lock";
      RETURN_IF_ERROR(MakeLockFolder(folder, longest_turn));
      locked->lock_folder_ = folder;
    }
  }
}

LockedFile::~LockedFile() {
  file_.reset();
  if (!lock_folder_.empty()) rmdir(lock_folder_.c_str());
}

}  // namespace blockmap

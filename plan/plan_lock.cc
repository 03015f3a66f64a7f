#include "plan/plan_lock.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "plan/folder_layout.h"

namespace blockmap {
namespace {

namespace fs = std::filesystem;

// How often a job starts again because the plan was replaced while it waited.
constexpr int kMaxAttempts = 100;

// A committed map keeps its inode, and so its locks, when it moves up.
FileDescriptor OpenMap(const fs::path& folder, int access) {
  const int flags = access | O_NONBLOCK | O_CLOEXEC;
  const int committed = open((folder / kCommittedFolder / kMapFile).c_str(), flags);
  return FileDescriptor(committed >= 0 ? committed : open((folder / kMapFile).c_str(), flags));
}

// NFS gives an exclusive lock only on a file that is open for writing. Other file systems do not
// mind, and the map may be another user's.
FileDescriptor OpenMapForWriter(const fs::path& folder) {
  FileDescriptor writable = OpenMap(folder, O_RDWR);
  return writable.get() >= 0 ? std::move(writable) : OpenMap(folder, O_RDONLY);
}

bool IsSameFile(const FileDescriptor& one, const FileDescriptor& other) {
  struct stat first {};
  struct stat second {};
  return fstat(one.get(), &first) == 0 && fstat(other.get(), &second) == 0 &&
         first.st_ino == second.st_ino;
}

}  // namespace

PlanLock PlanLock::ForJob(const fs::path& folder) {
  for (int attempt = 1;; ++attempt) {
    FileDescriptor map = OpenMap(folder, O_RDONLY);
    const bool is_locked = TEMP_FAILURE_RETRY(flock(map.get(), LOCK_SH)) == 0;
    if (!is_locked || attempt == kMaxAttempts || IsSameFile(map, OpenMap(folder, O_RDONLY))) {
      return PlanLock(std::move(map));
    }
  }
}

std::optional<PlanLock> PlanLock::ForWriter(const fs::path& folder) {
  FileDescriptor map = OpenMapForWriter(folder);
  if (flock(map.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) return std::nullopt;
  return PlanLock(std::move(map));
}

}  // namespace blockmap

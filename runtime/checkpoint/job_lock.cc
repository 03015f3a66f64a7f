#include "runtime/checkpoint/job_lock.h"

#include <fcntl.h>
#include <sys/file.h>

#include <cerrno>

namespace blockmap {

absl::StatusOr<FileDescriptor> LockForJob(const std::filesystem::path& lock_file,
                                          const absl::Status& if_taken) {
  // The file stays, since removing it would let two jobs lock two files of that name.
  FileDescriptor lock(open(lock_file.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666));
  if (lock.get() < 0) return FileError("write", lock_file, errno);
  // Any other failure means a file system without locks, where one job at a time still works.
  if (flock(lock.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) return if_taken;
  return lock;
}

}  // namespace blockmap

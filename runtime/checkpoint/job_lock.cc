#include "runtime/checkpoint/job_lock.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <cerrno>

#include "base/hash.h"

namespace blockmap {
namespace {

namespace fs = std::filesystem;

// An abstract socket's name has one holder on a host, and ends with its process as a lock does.
// Nothing can connect to this one, since it never listens.
absl::StatusOr<FileDescriptor> LockOnThisHost(const fs::path& lock_file,
                                              const absl::Status& if_taken) {
  std::error_code error;
  const fs::path whole = fs::canonical(lock_file, error);
  if (error) return FileError("lock", lock_file, error.value());
  const std::string name = "blockmap-lock-" + HashText(StableHash(whole.string()));
  sockaddr_un address = {.sun_family = AF_UNIX};
  name.copy(&address.sun_path[1], name.size());
  FileDescriptor lock(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (lock.get() >= 0 &&
      bind(lock.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0) {
    return lock;
  }
  return errno == EADDRINUSE ? if_taken : FileError("lock", lock_file, errno);
}

}  // namespace

absl::StatusOr<FileDescriptor> LockForJob(const fs::path& lock_file, const absl::Status& if_taken) {
  constexpr int kFlags = O_NOFOLLOW | O_CLOEXEC;
  // NFS locks only a file that is open for writing. An object store opens none for writing twice.
  int opened = open(lock_file.c_str(), O_RDWR | O_CREAT | kFlags, 0666);
  const int error = errno;
  if (opened < 0) opened = open(lock_file.c_str(), O_RDONLY | O_NONBLOCK | kFlags);
  if (opened < 0) return FileError("write", lock_file, error);
  FileDescriptor lock(opened);
  if (flock(lock.get(), LOCK_EX | LOCK_NB) != 0) {
    return errno == EWOULDBLOCK ? if_taken : LockOnThisHost(lock_file, if_taken);
  }
  // A job that held the lock a moment ago may have removed the file that is now locked.
  struct stat locked {};
  struct stat named {};
  if (fstat(lock.get(), &locked) != 0 || lstat(lock_file.c_str(), &named) != 0 ||
      named.st_ino != locked.st_ino) {
    return if_taken;
  }
  return lock;
}

}  // namespace blockmap

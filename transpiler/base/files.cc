#include "transpiler/base/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "transpiler/base/status.h"
#include "transpiler/base/text.h"

namespace blockmap {

FileDescriptor::~FileDescriptor() {
  if (descriptor_ >= 0) close(descriptor_);
}

absl::Status FileError(absl::string_view verb, const std::filesystem::path& path, int error) {
  const bool device_failed = error == ENOSPC || error == EDQUOT || error == EIO || error == EFBIG;
  return {device_failed ? absl::StatusCode::kUnavailable : absl::StatusCode::kInvalidArgument,
          absl::StrCat("cannot ", verb, " ", Quote(path.string()), ": ",
                       std::generic_category().message(error))};
}

absl::StatusOr<std::string> ReadFileStart(const std::filesystem::path& path, int64_t most_bytes) {
  const FileDescriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  struct stat facts {};
  if (file.get() < 0 || fstat(file.get(), &facts) != 0) return FileError("read", path, errno);
  std::string bytes;
  int64_t filled = 0;
  while (filled < most_bytes) {
    if (filled == std::ssize(bytes)) {
      bytes.resize(std::min(most_bytes, std::max<int64_t>(facts.st_size + 1, 2 * filled + 4096)));
    }
    const ssize_t got = read(file.get(), bytes.data() + filled, bytes.size() - filled);
    if (got == 0) break;
    if (got < 0 && errno != EINTR) return FileError("read", path, errno);
    filled += std::max<ssize_t>(got, 0);
  }
  bytes.resize(filled);
  return bytes;
}

absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path) {
  std::error_code not_regular;
  const uintmax_t size = std::filesystem::file_size(path, not_regular);
  if (not_regular || size <= kMostFileBytes) {
    ASSIGN_OR_RETURN(std::string bytes, ReadFileStart(path, kMostFileBytes + 1));
    if (std::ssize(bytes) <= kMostFileBytes) return bytes;
  }
  return BadInput(Quote(path.string()),
                  " is past the limit of 2 GiB, which is protobuf's; if it is a program, save it "
                  "without call stacks and without weights inlined as constants");
}

absl::Status WriteFile(const std::filesystem::path& path, absl::string_view bytes) {
  FileDescriptor file(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
  if (file.get() < 0) return FileError("write", path, errno);
  while (!bytes.empty()) {
    const ssize_t put = write(file.get(), bytes.data(), bytes.size());
    if (put < 0 && errno != EINTR) return FileError("write", path, errno);
    bytes.remove_prefix(std::max<ssize_t>(put, 0));
  }
  // NFS reports a full disk only here.
  if (close(file.Release()) != 0) return FileError("write", path, errno);
  return absl::OkStatus();
}

}  // namespace blockmap

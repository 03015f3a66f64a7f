#include "base/files.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "base/input_file.h"
#include "base/status.h"
#include "base/text.h"

namespace blockmap {

FileDescriptor::~FileDescriptor() {
  if (descriptor_ >= 0) close(descriptor_);
}

absl::Status FileError(absl::string_view verb, const std::filesystem::path& path, int error) {
  const bool machine_failed = error == ENOSPC || error == EDQUOT || error == EIO ||
                              error == EFBIG || error == EMFILE || error == ENFILE;
  return {machine_failed ? absl::StatusCode::kUnavailable : absl::StatusCode::kInvalidArgument,
          absl::StrCat("cannot ", verb, " ", Quote(path.string()), ": ",
                       std::generic_category().message(error),
                       error == EMFILE ? "; raise the limit with ulimit -n" : "")};
}

absl::StatusOr<std::string> ReadFileStart(const std::filesystem::path& path, int64_t max_bytes) {
  ASSIGN_OR_RETURN(InputFile file, InputFile::Open(path));
  std::string bytes;
  RETURN_IF_ERROR(file.Append(max_bytes, bytes));
  return bytes;
}

absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path) {
  return ReadFileIf(/*check=*/nullptr, path);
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

#include "base/input_file.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <vector>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "base/text.h"

namespace blockmap {
namespace {

// Whether there are bytes, or the writer has come and gone, in time. -1 waits for ever.
bool WaitForInput(int descriptor, int milliseconds) {
  pollfd wanted = {.fd = descriptor, .events = POLLIN};
  int ready = 0;
  do {
    ready = poll(&wanted, 1, milliseconds);
  } while (ready < 0 && errno == EINTR);
  return ready > 0;
}

absl::Status TooLarge(const std::filesystem::path& path) {
  return BadInput(Quote(path.string()),
                  " is past the limit of 2 GiB; if it is a program, save it without call stacks "
                  "and without weights inlined as constants");
}

}  // namespace

absl::StatusOr<InputFile> InputFile::Open(const std::filesystem::path& path,
                                          absl::Duration writer_timeout) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer for ever.
  FileDescriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat facts {};
  if (file.get() < 0 || fstat(file.get(), &facts) != 0) return FileError("read", path, errno);
  InputFile input(path, std::move(file));
  input.size_ = S_ISREG(facts.st_mode) ? facts.st_size : 0;
  input.is_device_ =
      (S_ISCHR(facts.st_mode) || S_ISBLK(facts.st_mode)) && isatty(input.file_.get()) == 0;
  input.awaits_writer_ = S_ISFIFO(facts.st_mode);
  input.writer_timeout_ = writer_timeout;
  return input;
}

absl::StatusOr<int64_t> InputFile::ReadSome(char* bytes, int64_t count) {
  bool timed_out =
      std::exchange(awaits_writer_, false) &&
      !WaitForInput(file_.get(), static_cast<int>(absl::ToInt64Milliseconds(writer_timeout_)));
  while (true) {
    // An empty pipe gives 0 if it has no writer, and EAGAIN if its writer is slow.
    const ssize_t got = read(file_.get(), bytes, count);
    if (got == 0 && timed_out) {
      return BadInput("cannot read ", Quote(path_.string()), ": it is a pipe that nothing opened ",
                      "for writing within ", absl::FormatDuration(writer_timeout_),
                      "; start its writer first");
    }
    if (got >= 0) return got;
    if (errno != EAGAIN && errno != EINTR) return FileError("read", path_, errno);
    timed_out = false;
    WaitForInput(file_.get(), -1);
  }
}

absl::Status InputFile::Append(int64_t count, std::string& bytes) {
  int64_t filled = std::ssize(bytes);
  const int64_t end = filled + count;
  while (filled < end) {
    // Room is made as it is needed, since `count` may be far more than there is.
    if (filled == std::ssize(bytes)) {
      bytes.resize(
          std::min(end, filled <= size_ ? std::max<int64_t>(size_ + 1, 4096) : 2 * filled));
    }
    ASSIGN_OR_RETURN(const int64_t got,
                     ReadSome(bytes.data() + filled, std::ssize(bytes) - filled));
    if (got == 0) break;
    filled += got;
  }
  bytes.resize(filled);
  return absl::OkStatus();
}

absl::StatusOr<std::string> InputFile::ReadStart() {
  std::string start;
  RETURN_IF_ERROR(Append(kPieceBytes, start));
  if (is_device_ && std::ssize(start) == kPieceBytes) {
    return BadInput("cannot read ", Quote(path_.string()),
                    ": it is a device; give a file or a pipe");
  }
  return start;
}

absl::StatusOr<std::string> InputFile::ReadRest(std::string start, StartCheck check) {
  if (size_ > kMaxFileBytes) return TooLarge(path_);
  if (std::ssize(start) < kPieceBytes) return start;
  if (check != nullptr) RETURN_IF_ERROR(InContext(Quote(path_.string()), check(start)));
  if (has_size()) {
    RETURN_IF_ERROR(Append(kMaxFileBytes + 1 - kPieceBytes, start));
    if (std::ssize(start) > kMaxFileBytes) return TooLarge(path_);
    return start;
  }
  // Growing one string would take twice the memory before an endless pipe is refused.
  std::vector<std::string> pieces;
  pieces.push_back(std::move(start));
  for (int64_t total = kPieceBytes; total <= kMaxFileBytes; total += kPieceBytes) {
    pieces.emplace_back().reserve(kPieceBytes);
    RETURN_IF_ERROR(Append(kPieceBytes, pieces.back()));
    if (std::ssize(pieces.back()) < kPieceBytes) return absl::StrJoin(pieces, "");
  }
  return TooLarge(path_);
}

absl::StatusOr<std::string> ReadFileIf(StartCheck check, const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(InputFile file, InputFile::Open(path));
  ASSIGN_OR_RETURN(std::string start, file.ReadStart());
  return file.ReadRest(std::move(start), check);
}

}  // namespace blockmap

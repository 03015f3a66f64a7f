#include "runtime/metrics/trace_file.h"

#include <unistd.h>

#include <cerrno>

#include "absl/strings/match.h"
#include "base/status.h"
#include "base/text.h"
#include "runtime/metrics/locked_file.h"

namespace blockmap {
namespace {

constexpr absl::string_view kHead = "{\"otherData\":{\"producer\":\"blockmap\"},\"traceEvents\":[";
constexpr absl::string_view kTail = "\n]}\n";

absl::StatusOr<std::unique_ptr<LockedFile>> LockTraceFile(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(std::unique_ptr<LockedFile> file, LockedFile::Open(path));
  std::string head(kHead.size(), '\0');
  const ssize_t bytes = pread(file->descriptor(), head.data(), head.size(), 0);
  if (bytes < 0) return FileError("read", path, errno);
  if (bytes > 0 && head != kHead) {
    return BadInput(Quote(path.string()), " holds something other than a trace; give --trace ",
                    "another file");
  }
  return file;
}

}  // namespace

absl::Status CheckTraceFile(const std::filesystem::path& path) {
  return LockTraceFile(path).status();
}

absl::Status AddTraceLines(const std::filesystem::path& path, const std::string& lines) {
  ASSIGN_OR_RETURN(const std::unique_ptr<LockedFile> locked, LockTraceFile(path));
  const int file = locked->descriptor();
  const off_t size = lseek(file, 0, SEEK_END);
  const std::string text = absl::StrCat(size == 0 ? kHead : ",", lines, kTail);
  const ssize_t written =
      pwrite(file, text.data(), text.size(), size == 0 ? 0 : size - std::ssize(kTail));
  if (written == std::ssize(text)) return absl::OkStatus();
  return FileError("write", path, written < 0 ? errno : ENOSPC);
}

absl::Status StartTraceFile(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const std::unique_ptr<LockedFile> locked, LockTraceFile(path));
  const int file = locked->descriptor();
  return ftruncate(file, 0) == 0 ? absl::OkStatus() : FileError("write", path, errno);
}

absl::Status MendTraceFile(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const std::unique_ptr<LockedFile> locked, LockTraceFile(path));
  const int file = locked->descriptor();
  std::string end(std::min<off_t>(lseek(file, 0, SEEK_END), 1 << 20), '\0');
  const off_t start = lseek(file, -std::ssize(end), SEEK_END);
  if (read(file, end.data(), end.size()) != std::ssize(end)) return FileError("read", path, errno);
  if (end.empty() || absl::EndsWith(end, kTail)) return absl::OkStatus();
  const size_t last_whole = end.rfind(",\n");
  if (last_whole == std::string::npos)
    return ftruncate(file, 0) == 0 ? absl::OkStatus() : FileError("write", path, errno);
  const off_t size = start + static_cast<off_t>(last_whole);
  const bool is_mended = ftruncate(file, size) == 0 &&
                         pwrite(file, kTail.data(), kTail.size(), size) == std::ssize(kTail);
  return is_mended ? absl::OkStatus() : FileError("write", path, errno);
}

}  // namespace blockmap

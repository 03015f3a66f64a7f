#include "base/event_channel.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <tuple>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace blockmap {
namespace {

// Above those that shell scripts redirect.
constexpr int kMinEventDescriptor = 64;

}  // namespace

EventWriter::EventWriter(absl::string_view variable) {
  const std::vector<absl::string_view> parts = absl::StrSplit(variable, ':');
  if (parts.size() != 3 || !absl::SimpleAtoi(parts[0], &descriptor_) ||
      !absl::SimpleAtoi(parts[1], &device_) || !absl::SimpleAtoi(parts[2], &inode_)) {
    descriptor_ = -1;
  }
}

const EventWriter& EventWriter::OfThisProcess() {
  static const EventWriter writer(absl::NullSafeStringView(std::getenv(kEventsVariable)));
  return writer;
}

// This is asked before each write, since a script may close its descriptors at any time.
bool EventWriter::IsConnected() const {
  struct stat file {};
  return descriptor_ >= 0 && fstat(descriptor_, &file) == 0 && file.st_dev == device_ &&
         file.st_ino == inode_;
}

bool EventWriter::replaces_log() const { return descriptor_ == STDERR_FILENO && IsConnected(); }

void EventWriter::Write(const Event& event) const {
  if (!IsConnected()) return;
  const std::string line = EncodeEvent(event);
  if (descriptor_ == STDERR_FILENO) {
    // It may be a pipe, where only the stream's lock keeps threads' long lines apart.
    std::fwrite(line.data(), 1, line.size(), stderr);
  } else {
    std::ignore = TEMP_FAILURE_RETRY(write(descriptor_, line.data(), line.size()));
  }
}

absl::StatusOr<EventReader> EventReader::Create() {
  const FileDescriptor made(memfd_create("blockmap-events", MFD_CLOEXEC));
  if (made.get() < 0) return FileError("make", "a file for events", errno);
  int moved = fcntl(made.get(), F_DUPFD_CLOEXEC, kMinEventDescriptor);
  // The limit on open files may allow no number that high.
  if (moved < 0) moved = fcntl(made.get(), F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
  FileDescriptor file(moved);
  if (moved < 0 || fcntl(moved, F_SETFL, O_APPEND) != 0) {
    return FileError("make", "a file for events", errno);
  }
  return EventReader(std::move(file));
}

std::string EventReader::variable() const {
  struct stat file {};
  fstat(file_.get(), &file);
  return absl::StrCat(file_.get(), ":", file.st_dev, ":", file.st_ino);
}

std::string EventReader::ReadNew() {
  struct stat file {};
  if (fstat(file_.get(), &file) != 0 || file.st_size <= offset_) return "";
  std::string bytes(file.st_size - offset_, '\0');
  bytes.resize(std::max<ssize_t>(0, pread(file_.get(), bytes.data(), bytes.size(), offset_)));
  offset_ += std::ssize(bytes);
  fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, offset_);
  return bytes;
}

}  // namespace blockmap

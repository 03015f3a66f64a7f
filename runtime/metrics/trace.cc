#include "runtime/metrics/trace.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <bit>
#include <cerrno>
#include <nlohmann/json.hpp>

#include "absl/time/clock.h"
#include "transpiler/base/files.h"
#include "transpiler/base/log.h"
#include "transpiler/base/status.h"
#include "transpiler/base/text.h"

namespace blockmap {
namespace {

constexpr absl::string_view kHead = "{\"otherData\":{\"producer\":\"blockmap\"},\"traceEvents\":[";
constexpr absl::string_view kTail = "\n]}\n";

// The lock is held until the result is closed.
absl::StatusOr<FileDescriptor> LockTraceFile(const std::filesystem::path& path) {
  FileDescriptor file(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (file.get() < 0 || flock(file.get(), LOCK_EX) != 0) return FileError("write", path, errno);
  std::string head(kHead.size(), '\0');
  const ssize_t bytes = pread(file.get(), head.data(), head.size(), 0);
  if (bytes < 0) return FileError("read", path, errno);
  if (bytes > 0 && head != kHead) {
    return BadInput(Quote(path.string()), " holds something other than a trace; give --trace ",
                    "another file");
  }
  return file;
}

absl::Status AddLines(const std::filesystem::path& path, const std::string& lines) {
  ASSIGN_OR_RETURN(const FileDescriptor file, LockTraceFile(path));
  const off_t size = lseek(file.get(), 0, SEEK_END);
  const std::string text = absl::StrCat(size == 0 ? kHead : ",", lines, kTail);
  const ssize_t written =
      pwrite(file.get(), text.data(), text.size(), size == 0 ? 0 : size - std::ssize(kTail));
  if (written == std::ssize(text)) return absl::OkStatus();
  return FileError("write", path, written < 0 ? errno : ENOSPC);
}

}  // namespace

absl::Status StartTraceFile(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const FileDescriptor file, LockTraceFile(path));
  return ftruncate(file.get(), 0) == 0 ? absl::OkStatus() : FileError("write", path, errno);
}

absl::StatusOr<Trace> Trace::Open(const std::filesystem::path& path, std::string role, int process,
                                  std::vector<std::string> tracks) {
  Trace trace;
  if (path.empty()) return trace;
  RETURN_IF_ERROR(LockTraceFile(path).status());
  trace.path_ = path;
  trace.role_ = std::move(role);
  trace.process_ = process;
  trace.tracks_ = std::move(tracks);
  trace.events_.reserve(trace.room_ = kMostEvents);
  return trace;
}

// The time of day, so that the processes of several hosts line up as well as their clocks do.
void Trace::Add(Event event) {
  event.nanoseconds = absl::GetCurrentTimeNanos();
  events_.push_back(event);
}

std::string Trace::Lines(const BlockMap& map) const {
  std::string lines;
  const auto add = [&](const char* phase, int track, nlohmann::json event) {
    // Perfetto takes id 0 for the kernel.
    event.update({{"ph", phase}, {"pid", process_ + 1}, {"tid", track + 1}});
    absl::StrAppend(&lines, lines.empty() ? "\n" : ",\n",
                    event.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
  };
  if (!has_written_) add("M", 0, {{"name", "process_name"}, {"args", {{"name", role_}}}});
  for (int track = 0; !has_written_ && track < std::ssize(tracks_); ++track) {
    add("M", track, {{"name", "thread_name"}, {"args", {{"name", tracks_[track]}}}});
  }
  for (const Event& event : events_) {
    nlohmann::json object = {{"ts", event.nanoseconds / 1000}};
    if (event.name != nullptr) {
      object.update({{"name", event.name}, {"args", {{"step", event.step}}}});
    }
    if (event.variable >= 0) object["args"]["variable"] = map.variables[event.variable].name;
    add(event.name != nullptr ? "B" : "E", event.track, std::move(object));
  }
  return lines;
}

void Trace::EndStep(int64_t step, const BlockMap& map) {
  End(0);
  if (std::has_single_bit(static_cast<uint64_t>(step))) Write(map);
}

void Trace::Write(const BlockMap& map) {
  if (events_.empty()) return;
  const absl::Status status = AddLines(path_, Lines(map));
  has_written_ = true;
  room_ = status.ok() ? room_ - events_.size() : 0;
  events_.clear();
  if (room_ > 0) return;
  Log(role_, status.ok() ? absl::StrCat("the trace ends after its first ", kMostEvents, " events")
                         : std::string(status.message()));
}

}  // namespace blockmap

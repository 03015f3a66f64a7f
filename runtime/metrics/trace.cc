#include "runtime/metrics/trace.h"

#include <bit>
#include <nlohmann/json.hpp>

#include "absl/time/clock.h"
#include "base/log.h"
#include "base/status.h"
#include "runtime/metrics/trace_file.h"

namespace blockmap {

absl::StatusOr<Trace> Trace::Open(const std::filesystem::path& path, std::string role, int process,
                                  std::vector<std::string> tracks) {
  Trace trace;
  if (path.empty()) return trace;
  RETURN_IF_ERROR(CheckTraceFile(path));
  trace.path_ = path;
  trace.role_ = std::move(role);
  trace.process_ = process;
  trace.tracks_ = std::move(tracks);
  trace.events_.reserve(trace.room_ = kMaxEvents);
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
  const absl::Status status = AddTraceLines(path_, Lines(map));
  has_written_ = true;
  room_ = status.ok() ? room_ - events_.size() : 0;
  events_.clear();
  if (room_ > 0) return;
  Log(role_, status.ok() ? absl::StrCat("the trace ends after its first ", kMaxEvents, " events")
                         : std::string(status.message()));
}

}  // namespace blockmap

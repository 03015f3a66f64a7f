// A timeline of one process, in the Trace Event format that Perfetto opens.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "blockmap/block_map.h"

namespace blockmap {

// Spans nest within a track. The caller serialises calls.
class Trace {
 public:
  static constexpr size_t kMaxEvents = 500'000;

  // On track 0, for as long as it lives.
  class Span {
   public:
    Span(Trace& trace, const char* name, int64_t step, int variable) : trace_(trace) {
      trace.Begin(0, name, step, variable);
    }
    Span(const Span&) = delete;
    ~Span() { trace_.End(0); }

   private:
    Trace& trace_;
  };

  // One that records nothing.
  Trace() = default;
  // With an empty path, likewise. `process` tells apart the processes of a job.
  static absl::StatusOr<Trace> Open(const std::filesystem::path& path, std::string role,
                                    int process, std::vector<std::string> tracks);

  // Neither allocates. `name` must be a literal, and `variable` is an index into the map's.
  void Begin(int track, const char* name, int64_t step, int variable = -1) {
    if (events_.size() < room_) Add({name, track, variable, step});
  }
  void End(int track) { Begin(track, nullptr, 0); }

  // Ends a span of track 0. It writes after steps 1, 2, 4, 8 and so on, so that a job which is
  // interrupted leaves half of its steps or more, and few are disturbed.
  void EndStep(int64_t step, const BlockMap& map);
  // Adds the new events to the file, which is then whole again. A failure is only logged.
  void Write(const BlockMap& map);

 private:
  struct Event {
    const char* name;
    int track;
    int variable;
    int64_t step;
    int64_t nanoseconds = 0;
  };

  void Add(Event event);
  std::string Lines(const BlockMap& map) const;

  std::filesystem::path path_;
  std::string role_;
  int process_ = 0;
  std::vector<std::string> tracks_;
  size_t room_ = 0;
  bool has_written_ = false;
  std::vector<Event> events_;
};

}  // namespace blockmap

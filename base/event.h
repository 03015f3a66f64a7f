// What a process tells whoever started it, as values. Each event travels as one line of JSON.
// python/blockmap/_events.py reads the same lines.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace blockmap {

struct Event {
  enum class Kind {
    // These are also lines of the process's log.
    kDebug,  // From VLOG.
    kInfo,
    kNotice,    // Information that whoever started the job should see.
    kWaiting,   // Says whom a slow step waits for.
    kProgress,  // The figures of some steps, or of an evaluation.
    kBlockMap,
    kWarning,
    kError,  // A failed CHECK.
    kExit,   // Why a command is about to exit with an error.
    // These are not.
    kStarted,  // Shows that the process's events arrive.
    kListening,
    kAllTrainersJoined,
    kSaved,
    kFailed,
    kEpoch,         // The message is its plan's map, and `step` its number.
    kReplaceable,   // From a trainer. The message is empty, or says why it is not.
    kNeedsRestart,  // The job could not get over a loss, and only a checkpoint can help.
  };

  Kind kind = Kind::kInfo;
  std::string role;  // "pserver 0", "trainer 1", "transpile".
  std::string message;
  std::string culprit;  // For kFailed: the role with which the failure began, if it is another's.
  int64_t step = 0;     // For kSaved.
  int64_t unix_microseconds = 0;
  std::vector<int> absent;  // For kEpoch: the pservers that it lacks.

  bool operator==(const Event&) const = default;
};

// With the present time.
Event MakeEvent(Event::Kind kind, absl::string_view role, absl::string_view message = "");

// "<UTC time> <role>: <message>" and a newline, as docs/training.md describes it.
std::string LogLineOf(const Event& event);

// Ends with a newline, and holds no other. Bytes that are not UTF-8 are replaced.
std::string EncodeEvent(const Event& event);
// Absent if the line is something else.
std::optional<Event> DecodeEvent(absl::string_view line);

// Takes a stream in pieces of any size, and skips the lines that are not events.
class EventDecoder {
 public:
  std::vector<Event> Feed(absl::string_view bytes);

 private:
  std::string partial_line_;
};

}  // namespace blockmap

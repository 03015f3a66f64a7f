// The way from a process to its supervisor: an inherited descriptor that a variable names.
//
// The descriptor is a file in memory and not a pipe. A write therefore never waits for a slow
// supervisor, loses nothing, raises no SIGPIPE, and is not mixed with that of a forked child.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "base/event.h"
#include "base/files.h"

namespace blockmap {

// Its value is "<descriptor>:<device>:<inode>". A program in between may close the descriptor and
// pass the variable on, so the number alone could come to mean one of the user's files.
inline constexpr const char* kEventsVariable = "BLOCKMAP_EVENTS";

// The process's end. Any thread may use it.
class EventWriter {
 public:
  // A value that is empty or malformed means that there is no supervisor.
  explicit EventWriter(absl::string_view variable);
  // The one that this process's environment named when it was first asked for.
  static const EventWriter& OfThisProcess();

  // Does nothing unless the descriptor still is the file that the variable named.
  void Write(const Event& event) const;
  // The Python package names a command's standard error, to get all of the log as events.
  bool replaces_log() const;

 private:
  bool IsConnected() const;

  int descriptor_ = -1;
  uint64_t device_ = 0;
  uint64_t inode_ = 0;
};

// The supervisor's end.
class EventReader {
 public:
  static absl::StatusOr<EventReader> Create();

  // It is closed on exec. The child clears that flag, and gets `variable()` as kEventsVariable.
  int descriptor() const { return file_.get(); }
  std::string variable() const;

  // What has been written since the last call, for an EventDecoder. Its memory is given back.
  std::string ReadNew();

 private:
  explicit EventReader(FileDescriptor file) : file_(std::move(file)) {}

  FileDescriptor file_;
  int64_t offset_ = 0;
};

}  // namespace blockmap

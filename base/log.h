// The log of a process, and glog's CHECK and VLOG.
//
// CHECK and its family are for our own broken invariants. Bad programs, flags, files and peers get
// a Status. VLOG(1) is for connections and processes, and VLOG(2) for single frames.
#pragma once

#include <glog/logging.h>

#include "absl/strings/string_view.h"
#include "base/event.h"

// As glog's own, but straight to our sink. In a user's program, glog may not be initialised, or may
// be that of a framework, and the library must neither change it nor write into its files.
#undef VLOG
#define VLOG(level)                                          \
  for (bool is_on = VLOG_IS_ON(level); is_on; is_on = false) \
  LOG_TO_SINK_BUT_NOT_TO_LOGFILE(::blockmap::ProcessLogSink(), INFO)

namespace blockmap {

// Writes one line to standard error, and tells the supervisor if there is one. No line is ever cut.
// glog's minloglevel applies, except to the block map, to progress and to the reason for an exit,
// which tools read. Any thread may call these, under any lock.
void Log(Event::Kind kind, absl::string_view role, absl::string_view message);
inline void Log(absl::string_view role, absl::string_view message) {
  Log(Event::Kind::kInfo, role, message);
}
inline void LogWarning(absl::string_view role, absl::string_view message) {
  Log(Event::Kind::kWarning, role, message);
}

// Gives glog's messages our format, under the role that was set last.
google::LogSink* ProcessLogSink();
void SetLogRole(absl::string_view role);

// Takes lines in place of standard error, except those for which it returns false. It is called
// with the caller's locks held, so it must not wait.
using LogHandler = bool (*)(const Event& line);
void SetLogHandler(LogHandler handler);

// For our own executables only, since it changes what the whole process shares. Sends all of glog's
// messages to our sink and none to files, and makes a crash leave a stack trace.
void InitProcessLogging(absl::string_view role);

}  // namespace blockmap

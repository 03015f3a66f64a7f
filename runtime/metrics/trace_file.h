// The file that all processes of a job add their traces to. It is whole JSON after every write.
#pragma once

#include <filesystem>
#include <string>

#include "absl/status/status.h"

namespace blockmap {

// All of these make a file that is absent, and refuse one that holds anything but a trace.
absl::Status CheckTraceFile(const std::filesystem::path& path);
// Empties it.
absl::Status StartTraceFile(const std::filesystem::path& path);
// `lines` are events, each after a line break, with commas between them.
absl::Status AddTraceLines(const std::filesystem::path& path, const std::string& lines);
// Drops the part of an event that a process was killed in the middle of writing.
absl::Status MendTraceFile(const std::filesystem::path& path);

}  // namespace blockmap

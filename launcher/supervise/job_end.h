// How a job has ended, and how that is told to the user.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace blockmap::launcher {

inline constexpr int kBadInputStatus = 2;  // The exit status of a process that refuses its input.
inline constexpr int kSignalStatus = 128;  // Plus the signal, as a shell reports a death.

struct JobEnd {
  int exit_status = 0;   // Of the process at fault, or 128 plus a signal. 0 if all went well.
  int interruption = 0;  // The signal with which the supervisor was told to end the job, if any.
  std::string cause;     // "trainer 1 was killed by SIGKILL"
  std::filesystem::path log;  // Of the process at fault.
  std::vector<std::string> log_end;
  int64_t restarts = 0;
  bool is_out_of_memory = false;
  bool has_lost_a_host = false;  // Starting again is then for the caller, who has to find one.
  std::map<std::string, int64_t> peak_bytes;  // By the commands' names.
};

// "SIGKILL"
std::string SignalName(int signal);

// Of a job that this signal has ended.
JobEnd EndBySignal(int signal);

// Its cause, and the end of the log at fault.
std::string FailureText(const JobEnd& end);

// "...; starting the job again (restart 1 of 3)", for one that has ended so.
std::string RestartNotice(const JobEnd& end, int64_t max_restarts);

}  // namespace blockmap::launcher

#include "launcher/supervise/job_end.h"

#include <cstring>

#include "absl/strings/str_cat.h"
#include "base/text.h"

namespace blockmap::launcher {

std::string SignalName(int signal) {
  const char* name = sigabbrev_np(signal);
  return name != nullptr ? absl::StrCat("SIG", name) : absl::StrCat("signal ", signal);
}

JobEnd EndBySignal(int signal) {
  return {.exit_status = kSignalStatus + signal,
          .interruption = signal,
          .cause = "the job was ended by " + SignalName(signal)};
}

std::string FailureText(const JobEnd& end) {
  std::string text = end.cause;
  if (!end.log.empty()) {
    absl::StrAppend(&text, ". Its log is ", Quote(end.log.string()),
                    end.log_end.empty() ? "" : ", which ends:");
  }
  for (const std::string& line : end.log_end) absl::StrAppend(&text, "\n  ", line);
  return text;
}

std::string RestartNotice(const JobEnd& end, int64_t max_restarts) {
  return absl::StrCat(end.cause, "; starting the job again (restart ", end.restarts + 1, " of ",
                      max_restarts, ")");
}

}  // namespace blockmap::launcher

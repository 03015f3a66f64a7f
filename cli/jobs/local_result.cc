#include "cli/jobs/local_result.h"

#include <csignal>
#include <iostream>

#include "base/status.h"

namespace blockmap::cli {

void DieOf(int signal) {
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

absl::Status ReportLocalResult(const absl::StatusOr<launcher::LocalResult>& result) {
  RETURN_IF_ERROR(result.status());
  const launcher::JobEnd& end = result->end;
  std::cout << result->summary;
  const std::string failure = launcher::FailureText(end);
  if (end.interruption != 0) {
    std::cerr << "blockmap: " << failure << '\n';
    DieOf(end.interruption);
  }
  if (end.exit_status == 0) return absl::OkStatus();
  return end.exit_status == launcher::kBadInputStatus ? BadInput(failure)
                                                      : absl::AbortedError(failure);
}

}  // namespace blockmap::cli

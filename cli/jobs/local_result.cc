#include "cli/jobs/local_result.h"

#include <csignal>
#include <iostream>

#include "transpiler/base/status.h"
#include "transpiler/base/text.h"

namespace blockmap::cli {
namespace {

absl::Status JobFailure(const launcher::JobEnd& end) {
  std::string message = end.cause;
  if (!end.log.empty()) {
    absl::StrAppend(&message, ". Its log is ", Quote(end.log.string()),
                    end.log_end.empty() ? "" : ", which ends:");
  }
  for (const std::string& line : end.log_end) absl::StrAppend(&message, "\n  ", line);
  return end.exit_status == launcher::kBadInputStatus ? BadInput(message)
                                                      : absl::AbortedError(message);
}

}  // namespace

absl::Status ReportLocalResult(const absl::StatusOr<launcher::LocalResult>& result) {
  RETURN_IF_ERROR(result.status());
  const launcher::JobEnd& end = result->end;
  std::cout << result->summary;
  if (end.interruption != 0) {
    // A shell breaks off a script or a loop only if the command died of the signal.
    std::cerr << "blockmap: " << JobFailure(end).message() << '\n';
    std::signal(end.interruption, SIG_DFL);
    std::raise(end.interruption);
  }
  return end.exit_status == 0 ? absl::OkStatus() : JobFailure(end);
}

}  // namespace blockmap::cli

#include "launcher/resize/resize.h"

#include <iostream>
#include <memory>

#include "base/status.h"
#include "cli/jobs/flags.h"
#include "cli/jobs/running_job.h"
#include "plan/endpoints.h"
#include "runtime/transport/credentials.h"

namespace blockmap::cli {

Run ResizeCommand(Flags& flags) {
  struct Arguments {
    RunningJob job;
    std::string pservers;
    std::string timeout = "60s";
  };
  const auto arguments = std::make_shared<Arguments>();
  arguments->job.Declare(flags);
  flags.Text("--pservers", arguments->pservers,
             "A count, or the whole list as HOST:PORT,... if you start the new ones yourself",
             Flags::kRequired);
  flags.Text("--timeout", arguments->timeout,
             "How long to wait for the job or a new pserver. Copying may take longer",
             Flags::kOptional);
  return [arguments]() -> absl::Status {
    RETURN_IF_ERROR(InContext("--pservers", ParseEndpoints(arguments->pservers).status()));
    launcher::Resizing resizing = {.folder = arguments->job.Folder(),
                                   .pservers = arguments->pservers,
                                   .job = arguments->job.Options()};
    // A job that does not answer is waited for, but no wait mends this file.
    if (const std::string& given = arguments->job.credentials; !given.empty()) {
      RETURN_IF_ERROR(InContext("--credentials", transport::ReadCredentials(given).status()));
    }
    ASSIGN_OR_RETURN(resizing.timeout, DurationFlag("--timeout", arguments->timeout));
    ASSIGN_OR_RETURN(resizing.contacts, arguments->job.Endpoints());
    ASSIGN_OR_RETURN(const std::string report, launcher::Resize(resizing));
    std::cout << report;
    return absl::OkStatus();
  };
}

}  // namespace blockmap::cli

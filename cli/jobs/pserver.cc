#include <memory>

#include "base/status.h"
#include "cli/jobs/flags.h"
#include "runtime/job/dismissal.h"

namespace blockmap::cli {

Run PserverCommand(Flags& flags) {
  struct Arguments {
    ProcessFlags process = {.role = launcher::Role::kPserver};
    PserverFlags pserver;
    JobFlags job;
    std::string listen;
    SavingFlags saving;
    bool ends_with_script = false;
  };
  const auto arguments = std::make_shared<Arguments>();
  arguments->process.Declare(flags);
  flags.Text("--listen", arguments->listen, "HOST:PORT to bind, if not this pserver's endpoint",
             Flags::kOptional);
  arguments->saving.Declare(flags);
  arguments->pserver.Declare(flags);
  arguments->job.Declare(flags);
  flags.Switch("--end-with-script", arguments->ends_with_script,
               "For the Python package, whose script holds a lock on standard input");
  return [arguments]() -> absl::Status {
    if (arguments->ends_with_script) DismissWhenScriptEnds();
    ASSIGN_OR_RETURN(PserverOptions options, arguments->pserver.Options(arguments->job));
    ASSIGN_OR_RETURN(options.index, arguments->process.TakePlace(options.job));
    options.listen = arguments->listen;
    options.metrics = arguments->process.metrics;
    options.watches_signals = true;
    RETURN_IF_ERROR(arguments->saving.AddTo(options.checkpoints));
    return RunPserver(options);
  };
}

}  // namespace blockmap::cli

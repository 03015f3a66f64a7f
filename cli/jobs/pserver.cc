#include <memory>

#include "cli/jobs/flags.h"
#include "transpiler/base/status.h"

namespace blockmap::cli {

Run PserverCommand(Flags& flags) {
  struct Arguments {
    ProcessFlags process = {.role = launcher::Role::kPserver};
    PserverFlags pserver;
    JobFlags job;
    std::string listen;
    SavingFlags saving;
  };
  const auto arguments = std::make_shared<Arguments>();
  arguments->process.Declare(flags);
  flags.Text("--listen", arguments->listen, "HOST:PORT to bind, if not this pserver's endpoint",
             Flags::kOptional);
  arguments->saving.Declare(flags);
  arguments->pserver.Declare(flags);
  arguments->job.Declare(flags);
  return [arguments]() -> absl::Status {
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

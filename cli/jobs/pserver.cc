#include <cstdlib>
#include <memory>

#include "base/status.h"
#include "cli/jobs/flags.h"
#include "launcher/job/engine.h"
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
    std::optional<int64_t> default_seed = 0;
  };
  const auto arguments = std::make_shared<Arguments>();
  arguments->process.Declare(flags);
  flags.Text("--listen", arguments->listen, "HOST:PORT to bind, if not this pserver's endpoint",
             Flags::kOptional);
  arguments->saving.Declare(flags);
  arguments->pserver.Declare(flags);
  arguments->job.Declare(flags);
  flags.Group("For launchers");
  flags.Number("--default-seed", arguments->default_seed, 0,
               "Counts if there is no --seed, and no checkpoint has one", Flags::kOptional);
  flags.Switch("--end-with-script", arguments->ends_with_script,
               "For the Python package, whose script holds a lock on standard input");
  return [arguments]() -> absl::Status {
    if (arguments->ends_with_script) {
      // It has inherited the one core that mpirun has given its script.
      const std::optional<launcher::EngineTask> task = launcher::FindEngineTask(std::getenv);
      if (task && task->is_bound_by_default) launcher::UnbindFromCores();
      DismissWhenScriptEnds();
    }
    ASSIGN_OR_RETURN(PserverOptions options, arguments->pserver.Options(arguments->job));
    ASSIGN_OR_RETURN(options.index, arguments->process.TakePlace(options.job));
    options.listen = arguments->listen;
    options.metrics = arguments->process.metrics;
    options.watches_signals = true;
    options.default_seed = *arguments->default_seed;
    options.is_restartable = !arguments->saving.resume_job.empty();
    RETURN_IF_ERROR(arguments->saving.AddTo(options.checkpoints));
    return RunPserver(options);
  };
}

}  // namespace blockmap::cli

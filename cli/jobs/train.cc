#include <memory>

#include "base/status.h"
#include "cli/jobs/flags.h"
#include "cli/jobs/local_result.h"
#include "cli/transpile_flags.h"
#include "launcher/local/local_training.h"

namespace blockmap::cli {
namespace {

struct TrainArguments {
  TranspileFlags transpile;
  TrainerFlags trainer;
  PserverFlags pserver;
  JobFlags job;
  std::string out;
  bool no_checkpoints = false;
  bool start_over = false;
  std::optional<int64_t> max_restarts = 0;
};

absl::Status Train(const TrainArguments& arguments) {
  launcher::LocalTraining training = {.executable = std::filesystem::read_symlink("/proc/self/exe"),
                                      .main_program = arguments.transpile.main,
                                      .startup_program = arguments.transpile.startup,
                                      .out = arguments.out,
                                      .saves = !arguments.no_checkpoints,
                                      .starts_over = arguments.start_over,
                                      .max_restarts = *arguments.max_restarts};
  ASSIGN_OR_RETURN(training.transpile, arguments.transpile.Options());
  ASSIGN_OR_RETURN(training.pserver, arguments.pserver.Options(arguments.job));
  ASSIGN_OR_RETURN(training.trainer, arguments.trainer.Options(arguments.job));
  training.pserver.checkpoints.memory_bytes = training.transpile.pserver_memory_bytes;
  return ReportLocalResult(launcher::TrainLocally(training));
}

}  // namespace

Run TrainCommand(Flags& flags) {
  const auto arguments = std::make_shared<TrainArguments>();
  arguments->transpile.Declare(flags);
  flags.Group("Options");
  flags.Text("--out", arguments->out, "The folder for the plan, logs, checkpoints and weights",
             Flags::kRequired);
  arguments->trainer.Declare(flags, Flags::kRequired);
  arguments->pserver.Declare(flags);
  flags.Number("--max-restarts", arguments->max_restarts, 0,
               "How often to go on by itself after a process is killed", Flags::kOptional);
  flags.Switch("--start-over", arguments->start_over, "Set the folder's checkpoints aside");
  flags.Switch("--no-checkpoints", arguments->no_checkpoints, "Save none, not even at the end");
  arguments->job.Declare(flags);
  return [arguments] { return Train(*arguments); };
}

}  // namespace blockmap::cli

#include <csignal>
#include <iostream>
#include <memory>

#include "cli/jobs/flags.h"
#include "cli/transpile_flags.h"
#include "launcher/local_training.h"
#include "transpiler/base/status.h"
#include "transpiler/base/text.h"

namespace blockmap::cli {
namespace {

struct TrainArguments {
  TranspileFlags transpile;
  TrainerFlags trainer;
  PserverFlags pserver;
  JobFlags job;
  std::string out;
};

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

absl::Status Train(const TrainArguments& arguments) {
  launcher::LocalTraining training = {.executable = std::filesystem::read_symlink("/proc/self/exe"),
                                      .main_program = arguments.transpile.main,
                                      .startup_program = arguments.transpile.startup,
                                      .out = arguments.out};
  ASSIGN_OR_RETURN(training.transpile, arguments.transpile.Options());
  ASSIGN_OR_RETURN(training.pserver, arguments.pserver.Options(arguments.job));
  ASSIGN_OR_RETURN(training.trainer, arguments.trainer.Options(arguments.job));
  ASSIGN_OR_RETURN(const launcher::TrainingResult result, launcher::TrainLocally(training));
  std::cout << result.summary;
  if (result.end.interruption != 0) {
    // A shell breaks off a script or a loop only if the command died of the signal.
    std::cerr << "blockmap: " << JobFailure(result.end).message() << '\n';
    std::signal(result.end.interruption, SIG_DFL);
    std::raise(result.end.interruption);
  }
  return result.end.exit_status == 0 ? absl::OkStatus() : JobFailure(result.end);
}

}  // namespace

Run TrainCommand(Flags& flags) {
  const auto arguments = std::make_shared<TrainArguments>();
  arguments->transpile.Declare(flags);
  flags.Text("--out", arguments->out, "The folder for the plan, logs and weights",
             Flags::kRequired);
  arguments->trainer.Declare(flags, Flags::kRequired);
  arguments->pserver.Declare(flags);
  arguments->job.Declare(flags);
  return [arguments] { return Train(*arguments); };
}

}  // namespace blockmap::cli

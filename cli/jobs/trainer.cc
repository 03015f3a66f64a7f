#include <memory>

#include "base/status.h"
#include "cli/jobs/flags.h"

namespace blockmap::cli {

Run TrainerCommand(Flags& flags) {
  struct Arguments {
    ProcessFlags process = {.role = launcher::Role::kTrainer};
    TrainerFlags trainer;
    JobFlags job;
    bool own_data = false;
    std::string weights;
  };
  const auto arguments = std::make_shared<Arguments>();
  arguments->process.Declare(flags);
  arguments->trainer.Declare(flags, Flags::kOptional);
  flags.Switch("--own-data", arguments->own_data,
               "--data is this trainer's alone; without --data it has no samples");
  flags.Text("--weights", arguments->weights, "Where trainer 0 writes the trained parameters",
             Flags::kOptional);
  arguments->job.Declare(flags);
  return [arguments]() -> absl::Status {
    ASSIGN_OR_RETURN(TrainerOptions options, arguments->trainer.Options(arguments->job));
    ASSIGN_OR_RETURN(options.rank, arguments->process.TakePlace(options.job));
    options.own_data = arguments->own_data;
    options.weights = arguments->weights;
    options.metrics = arguments->process.metrics;
    options.watches_signals = true;
    return RunTrainer(options);
  };
}

}  // namespace blockmap::cli

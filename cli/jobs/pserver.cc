#include <cstdlib>
#include <memory>

#include "absl/strings/numbers.h"
#include "base/status.h"
#include "cli/jobs/flags.h"
#include "cli/jobs/prometheus.h"
#include "launcher/job/engine.h"
#include "launcher/job/rejoin.h"
#include "runtime/job/dismissal.h"
#include "runtime/kernels/cuda/cuda_gpu.h"
#include "transpiler/replan.h"

namespace blockmap::cli {
namespace {

// Without a launcher's LOCAL_RANK, the index still keeps neighbouring pservers on different GPUs.
absl::Status TakeOwnGpu(PserverOptions& options) {
  int local_rank = options.index;
  const char* const given = std::getenv("LOCAL_RANK");
  if (given != nullptr && (!absl::SimpleAtoi(given, &local_rank) || local_rank < 0)) {
    return BadInput("--device cuda: LOCAL_RANK is '", given, "'; give a number from 0 up");
  }
  std::string why_not;
  options.gpu = kernels::OpenCudaGpu(why_not, local_rank);
  return options.gpu ? absl::OkStatus() : BadInput("--device cuda: ", why_not);
}

absl::StatusOr<ProgramPair> MakePrograms(const std::string& source, const BlockMap& map,
                                         int pserver) {
  ASSIGN_OR_RETURN(Plan plan, RebuildPlan(source, map));
  return std::move(plan.pservers.at(pserver));
}

}  // namespace

Run PserverCommand(Flags& flags) {
  struct Arguments {
    ProcessFlags process = {.role = launcher::Role::kPserver};
    PserverFlags pserver;
    JobFlags job;
    std::string listen;
    SavingFlags saving;
    bool replaces_trainers = false;
    bool joins_if_running = false;
    bool ends_with_script = false;
    std::optional<int64_t> default_seed = 0;
  };
  const auto arguments = std::make_shared<Arguments>();
  arguments->process.Declare(flags);
  flags.Text("--listen", arguments->listen, "HOST:PORT to bind, if not this pserver's endpoint",
             Flags::kOptional);
  flags.Switch("--join", arguments->process.joins,
               "Wait for a running job to give it blocks, after a loss or for a resize");
  flags.Switch("--join-if-running", arguments->joins_if_running,
               "The same if the job has gone on without it, and else start as usual");
  flags.Switch("--replace-trainers", arguments->replaces_trainers,
               "When a trainer is lost, wait for a new process with its rank");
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
    if (options.gpu) RETURN_IF_ERROR(TakeOwnGpu(options));
    options.listen = arguments->listen;
    options.metrics = arguments->process.metrics;
    options.watches_signals = true;
    options.joins =
        arguments->process.joins ||
        (arguments->joins_if_running && launcher::HasJobGoneOnWithout(options.index, options.job));
    options.replaces_trainers = arguments->replaces_trainers;
    options.make_programs = MakePrograms;
    options.default_seed = *arguments->default_seed;
    options.is_restartable = !arguments->saving.resume_job.empty();
    RETURN_IF_ERROR(arguments->saving.AddTo(options.checkpoints));
    StatusBoard board;
    options.status_board = &board;
    ASSIGN_OR_RETURN(const std::shared_ptr<void> metrics,
                     OfferMetrics(options.prometheus, options.index, board));
    return RunPserver(options);
  };
}

}  // namespace blockmap::cli

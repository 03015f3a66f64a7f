#include "launcher/local_training.h"

#include <unistd.h>

#include <algorithm>
#include <iostream>

#include "absl/strings/str_join.h"
#include "launcher/commands.h"
#include "launcher/progress.h"
#include "transpiler/base/log.h"
#include "transpiler/base/status.h"
#include "transpiler/base/text.h"
#include "transpiler/plan/folder.h"

namespace blockmap::launcher {
namespace {

namespace fs = std::filesystem;

absl::Status CheckOptions(const LocalTraining& training) {
  if (training.transpile.target != Target::kNative) {
    return BadInput(
        "train runs native plans; leave out --target, or transpile and run stock Paddle");
  }
  if (training.pserver.staleness && training.transpile.mode != Mode::kAsync) {
    return BadInput("--staleness needs --mode async");
  }
  if (training.out.empty()) return BadInput("--out is empty; write . for this folder");
  return absl::OkStatus();
}

// Gives every role's refusal at once, so that one attempt shows all the missing ops.
absl::Status CheckCanRun(const Plan& plan, const TrainerOptions& trainer) {
  std::vector<absl::Status> refusals;
  const auto note = [&](const absl::Status& status) {
    if (!status.ok() && std::ranges::count(refusals, status) == 0) refusals.push_back(status);
  };
  note(CheckTrainerCanRun(trainer));
  for (const ProgramPair& pserver : plan.pservers) {
    note(CheckPserverCanRun(plan.map, pserver.main, pserver.startup));
  }
  if (refusals.empty()) return absl::OkStatus();
  const auto message = [](std::string* text, const absl::Status& status) {
    absl::StrAppend(text, status.message());
  };
  return {refusals[0].code(), absl::StrJoin(refusals, "\n", message)};
}

// The trainer's checks read a plan from disk, and a refused one must not replace the run's.
absl::StatusOr<Plan> MakeCheckedPlan(const LocalTraining& training) {
  ASSIGN_OR_RETURN(const TemporaryFolder folder, TemporaryFolder::Create());
  const fs::path& scratch = folder.path();
  RETURN_IF_ERROR(
      Transpile(training.main_program, training.startup_program, training.transpile, scratch)
          .status());
  ASSIGN_OR_RETURN(Plan plan, ReadPlan(scratch));
  TrainerOptions trainer = training.trainer;
  trainer.job.plan = scratch;
  RETURN_IF_ERROR(CheckCanRun(plan, trainer));
  return plan;
}

absl::StatusOr<RunFolder> PrepareRun(LocalTraining& training, const ReservedPorts& ports) {
  ASSIGN_OR_RETURN(Plan plan, MakeCheckedPlan(training));
  ASSIGN_OR_RETURN(RunFolder run, RunFolder::Claim(training.out));
  ASSIGN_OR_RETURN(training.pserver.job,
                   PrepareJob(training.pserver.job, run, ports, training.transpile));
  RETURN_IF_ERROR(WritePlan(plan, run.path()));
  std::error_code absent;
  const bool from_own_weights = fs::equivalent(training.trainer.init, run.weights(), absent);
  ASSIGN_OR_RETURN(const fs::path aside, run.SetEarlierRunAside());
  if (!aside.empty()) Log("train", "the earlier run's results are now in " + Quote(aside.string()));
  if (from_own_weights) {
    training.pserver.init = training.trainer.init = aside / run.weights().filename();
  }
  return run;
}

std::vector<Command> JobCommands(const LocalTraining& training, const RunFolder& run) {
  std::vector<Command> commands = PserverCommands(training.executable, training.pserver, run);
  TrainerOptions trainer = training.trainer;
  trainer.job = training.pserver.job;
  for (int i = 0; i < training.transpile.trainers; ++i) {
    trainer.rank = i;
    trainer.metrics = run.metrics(Role::kTrainer, i);
    trainer.weights = i == 0 ? run.weights() : fs::path();
    commands.push_back({absl::StrCat("trainer ", i), TrainerArguments(training.executable, trainer),
                        run.log(Role::kTrainer, i)});
  }
  return commands;
}

}  // namespace

absl::StatusOr<LocalResult> TrainLocally(LocalTraining training) {
  RETURN_IF_ERROR(CheckOptions(training));
  ASSIGN_OR_RETURN(const ReservedPorts ports, ReservePservers(training.transpile));
  ASSIGN_OR_RETURN(const RunFolder run, PrepareRun(training, ports));

  Progress progress(run, std::cerr);
  const Supervision supervision = {
      .stop_timeout = training.pserver.job.failure_timeout,
      .refresh = [&] { progress.Refresh(TerminalColumns(STDERR_FILENO)); }};
  const auto start = std::chrono::steady_clock::now();
  LocalResult result;
  ASSIGN_OR_RETURN(result.end, Supervise(JobCommands(training, run), supervision));
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  progress.Finish();
  if (result.end.exit_status == 0) {
    result.summary = RunSummary(run, static_cast<int>(ports.endpoints.size()),
                                training.transpile.trainers, elapsed.count());
  }
  return result;
}

}  // namespace blockmap::launcher

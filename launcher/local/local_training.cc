#include "launcher/local/local_training.h"

#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <sstream>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "base/log.h"
#include "base/status.h"
#include "base/text.h"
#include "launcher/job/commands.h"
#include "launcher/job/job_credentials.h"
#include "launcher/job/preflight.h"
#include "launcher/local/progress.h"
#include "launcher/supervise/console_thread.h"
#include "plan/folder.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/reader.h"
#include "runtime/checkpoint/report.h"
#include "runtime/transport/credentials.h"
#include "transpiler/replan.h"
#include "transpiler/staged_dumps.h"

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
  const CheckpointOptions& saving = training.pserver.checkpoints;
  if (!training.saves && (saving.every || saving.resume || !saving.continue_from.empty())) {
    return BadInput("--no-checkpoints rules out --checkpoint-every, --resume and --continue-from");
  }
  if (saving.resume && training.starts_over)
    return BadInput("give --resume or --start-over, not both");
  if (!saving.continue_from.empty() && !training.trainer.init.empty()) {
    return BadInput("--continue-from replaces all that --init would give; leave one out");
  }
  if (const fs::path file = transport::CredentialsPath(training.pserver.job); !file.empty()) {
    return transport::ReadCredentials(file).status();
  }
  return absl::OkStatus();
}

// Reads every byte. Damage is kDataLoss.
absl::Status CheckIsWhole(const fs::path& path) {
  std::ostringstream findings;
  absl::Status status = checkpoint::Verify(path, findings);
  if (!absl::IsDataLoss(status)) return status;
  return absl::DataLossError(absl::StripAsciiWhitespace(findings.str()));
}

absl::Status CheckCanResume(const fs::path& path, const BlockMap& map,
                            const TrainerOptions& trainer) {
  ASSIGN_OR_RETURN(const checkpoint::Manifest manifest, checkpoint::ReadManifest(path));
  RETURN_IF_ERROR(checkpoint::CheckSameModel(manifest, map));
  if (manifest.trainers.empty() || manifest.trainers[0].file == checkpoint::kNoFile) {
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const TensorFile state,
                   checkpoint::Reader(path, manifest).ReadTensors(manifest.trainers[0].file));
  return CheckTrainerCanResume(trainer, state.notes());
}

// The pservers would refuse these too, but only once the run's plan and results had been replaced.
absl::Status CheckCheckpoints(const LocalTraining& training, const BlockMap& map,
                              const TrainerOptions& trainer) {
  const CheckpointOptions& saving = training.pserver.checkpoints;
  const fs::path folder = training.out / checkpoint::kFolderOfARun;
  std::vector<checkpoint::Label> labels =
      checkpoint::List(folder).value_or(std::vector<checkpoint::Label>());
  if (training.starts_over) labels.clear();
  if (!labels.empty() && !saving.resume) {
    return BadInput(
        Quote(training.out.string()), " holds checkpoints, up to ", labels.front().Text(),
        "; add --resume to go on from there or --start-over to set them aside, or give ",
        "another --out");
  }
  if (labels.empty()) {
    if (saving.continue_from.empty()) return absl::OkStatus();
    RETURN_IF_ERROR(CheckPserverInputs({.checkpoints = {.continue_from = saving.continue_from,
                                                        .model_changes = saving.model_changes}},
                                       &map));
    ASSIGN_OR_RETURN(const fs::path source, checkpoint::Locate(saving.continue_from));
    const absl::Status fault = CheckIsWhole(source);
    return fault.ok() ? fault : BadInput(fault.message());
  }
  absl::Status fault;
  for (const checkpoint::Label& label : labels) {
    const fs::path path = folder / label.Text();
    fault = checkpoint::NamingCheckpoint(path, CheckCanResume(path, map, trainer));
    if (fault.ok()) fault = CheckIsWhole(path);
    if (!absl::IsDataLoss(fault)) return fault;
  }
  return BadInput("no checkpoint in ", Quote(folder.string()), " is whole: ", fault.message());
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
absl::StatusOr<Plan> MakeCheckedPlan(const LocalTraining& training,
                                     const TranspileOptions& options) {
  ASSIGN_OR_RETURN(const TemporaryFolder folder, TemporaryFolder::Create());
  const fs::path& scratch = folder.path();
  RETURN_IF_ERROR(
      Transpile(training.main_program, training.startup_program, options, scratch).status());
  ASSIGN_OR_RETURN(Plan plan, ReadPlan(scratch));
  TrainerOptions trainer = training.trainer;
  trainer.job.plan = scratch;
  RETURN_IF_ERROR(CheckCanRun(plan, trainer));
  RETURN_IF_ERROR(CheckPserverOptions(training.pserver, plan.map));
  RETURN_IF_ERROR(CheckCheckpoints(training, plan.map, trainer));
  return plan;
}

absl::Status CheckOutputs(const LocalTraining& training, const RunFolder& run) {
  NewFolders folders;
  RETURN_IF_ERROR(run.CreateSubfolders(folders));
  RETURN_IF_ERROR(CheckTracePath(training.pserver.job.trace));
  return CheckPserverOutputs(training.pserver);
}

// Every refusal comes from here, and writing the plan is the last step.
absl::StatusOr<RunFolder> ClaimRun(const LocalTraining& training) {
  std::optional<RunFolder> run;
  const auto claim = [&](const TranspileOptions& options) -> absl::Status {
    ASSIGN_OR_RETURN(Plan plan, MakeCheckedPlan(training, options));
    ASSIGN_OR_RETURN(RunFolder claimed, RunFolder::Claim(training.out));
    RETURN_IF_ERROR(CheckOutputs(training, claimed));
    return run.emplace(std::move(claimed)).InstallPlan(plan);
  };
  RETURN_IF_ERROR(WithStagedDumps(training.transpile, claim));
  return std::move(run).value();
}

absl::StatusOr<RunFolder> PrepareRun(LocalTraining& training, const ReservedPorts& ports) {
  CheckpointOptions& saving = training.pserver.checkpoints;
  if (training.saves) saving.folder = training.out / checkpoint::kFolderOfARun;
  ASSIGN_OR_RETURN(RunFolder run, ClaimRun(training));
  std::error_code absent;
  const bool from_own_weights = fs::equivalent(training.trainer.init, run.weights(), absent);
  // So that a restart means the same checkpoint, even if that job has saved another meanwhile.
  if (const auto source = checkpoint::Locate(saving.continue_from); source.ok()) {
    saving.continue_from = *source;
  }
  const bool from_own_checkpoint =
      training.starts_over &&
      fs::equivalent(saving.continue_from / "..", run.checkpoints(), absent);
  if (from_own_checkpoint) saving.continue_from = fs::canonical(saving.continue_from, absent);
  ASSIGN_OR_RETURN(const fs::path aside, run.SetEarlierRunAside(training.starts_over));
  if (from_own_checkpoint) {
    saving.continue_from = run.CheckpointsOf(aside) / saving.continue_from.filename();
  }
  if (!aside.empty()) Log("train", "the earlier run's results are now in " + Quote(aside.string()));
  if (from_own_weights) {
    training.pserver.init = training.trainer.init = aside / run.weights().filename();
  }
  ASSIGN_OR_RETURN(training.pserver.job,
                   PrepareJob(training.pserver.job, run, ports, training.transpile));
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
                        run.log(Role::kTrainer, i), training.transpile.mode == Mode::kAsync});
  }
  return commands;
}

// Gives pserver `index` a port of this job's, unless it has one.
absl::Status ProvideEndpoint(int index, std::vector<std::string>& endpoints, ReservedPorts& ports) {
  if (std::ranges::count(ports.endpoints, endpoints[index]) > 0) return absl::OkStatus();
  const std::string host = SplitEndpoint(ports.endpoints[0]).host;
  ASSIGN_OR_RETURN(ReservedPorts more, ReserveFreePorts(1, host));
  endpoints[index] = more.endpoints[0] =
      JoinEndpoint({host, SplitEndpoint(more.endpoints[0]).port});
  ports.Add(std::move(more));
  return absl::OkStatus();
}

absl::StatusOr<Command> JoinerCommand(const LocalTraining& training, const RunFolder& run,
                                      int index, std::vector<std::string> endpoints,
                                      ReservedPorts& ports) {
  if (index + training.transpile.trainers >= kMaxLocalProcesses) {
    return BadInput("a job on one machine has at most ", kMaxLocalProcesses, " processes");
  }
  RETURN_IF_ERROR(ProvideEndpoint(index, endpoints, ports));
  PserverOptions pserver = training.pserver;
  pserver.job.pservers = std::move(endpoints);
  pserver.index = index;
  pserver.joins = true;
  return PserverCommand(training.executable, pserver, run);
}

// The job starts again with the layout that a resize has given it.
absl::Status AdoptLayout(BlockMap map, LocalTraining& training, RunFolder& run,
                         ReservedPorts& ports) {
  for (int index = 0; index < std::ssize(map.pservers); ++index) {
    RETURN_IF_ERROR(ProvideEndpoint(index, map.pservers, ports));
  }
  training.pserver.job.pservers = map.pservers;
  ASSIGN_OR_RETURN(const BlockMap installed, ReadBlockMap(run.path()));
  if (installed.fingerprint == map.fingerprint && installed.pservers == map.pservers) {
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const std::string source, ReadPlanSource(run.path(), installed));
  ASSIGN_OR_RETURN(Plan plan, RebuildPlan(source, map));
  return run.InstallPlan(plan);
}

}  // namespace

absl::StatusOr<LocalResult> TrainLocally(LocalTraining training) {
  RETURN_IF_ERROR(CheckOptions(training));
  ASSIGN_OR_RETURN(ReservedPorts ports, ReservePservers(training.transpile));
  ASSIGN_OR_RETURN(RunFolder run, PrepareRun(training, ports));
  const SignalWatch signals;  // So that no signal leaves the credentials behind.
  ASSIGN_OR_RETURN(const JobCredentials credentials,
                   JobCredentials::Provide(run.path(), training.pserver.job));
  const bool resumes = checkpoint::Locate(run.checkpoints()).ok();
  training.pserver.replaces_trainers =
      training.max_restarts > 0 && training.transpile.mode == Mode::kSync;
  const std::vector<Command> commands = JobCommands(training, run);
  std::optional<BlockMap> layout;  // Of the last epoch after a first.
  const auto restart_commands = [&](int64_t /*restarts*/) -> absl::StatusOr<std::vector<Command>> {
    training.pserver.checkpoints.resume = training.saves;
    if (layout) RETURN_IF_ERROR(AdoptLayout(*layout, training, run, ports));
    return JobCommands(training, run);
  };

  Progress progress(run, std::cerr);
  std::optional<ConsoleThread> console;
  console.emplace([&](std::span<const Event> events) {
    progress.Refresh(events, TerminalColumns(STDERR_FILENO));
  });
  const Supervision supervision = {
      .rules = {.stop_timeout = training.pserver.job.failure_timeout,
                .max_restarts = training.max_restarts},
      .saves = [&] { return training.saves; },
      .folder = run.path(),
      .restart_commands = restart_commands,
      .joiner =
          [&](int index, std::vector<std::string> endpoints) {
            return JoinerCommand(training, run, index, std::move(endpoints), ports);
          },
      .log =
          [&](const std::string& message) {
            console->Add(MakeEvent(Event::Kind::kInfo, "train", message));
          },
      .on_event =
          [&](const Command& /*command*/, const Event& event) {
            if (Progress::Shows(event)) console->Add(event);
          },
      .on_epoch =
          [&](const JobEpoch& epoch) {
            progress.set_coordinator(epoch.coordinator);
            if (epoch.number > 1) layout = epoch.map;
          }};
  const auto start = std::chrono::steady_clock::now();
  LocalResult result;
  ASSIGN_OR_RETURN(result.end, SuperviseJob(commands, training.pserver.job, supervision));
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  console.reset();
  progress.Finish();
  run.RemovePartialWeights();
  if (result.end.exit_status == 0) {
    const size_t pservers = (layout ? layout->pservers : training.pserver.job.pservers).size();
    result.summary = RunSummary(run, static_cast<int>(pservers), training.transpile.trainers,
                                elapsed.count(), !resumes && result.end.restarts == 0);
  } else if (result.end.interruption != 0 && training.saves) {
    const absl::StatusOr<fs::path> newest = checkpoint::Locate(run.checkpoints());
    absl::StrAppend(&result.end.cause, newest.ok()
                                           ? "; --resume goes on from " + Quote(newest->string())
                                           : ", and has no checkpoint");
  }
  return result;
}

}  // namespace blockmap::launcher

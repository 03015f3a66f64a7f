#include "runtime/pserver/pserver.h"

#include <algorithm>
#include <array>

#include "base/log.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/folder.h"
#include "plan/log_line.h"
#include "runtime/checkpoint/initial_values.h"
#include "runtime/job/dismissal.h"
#include "runtime/job/job_folders.h"
#include "runtime/job/options.h"
#include "runtime/memory/cgroup.h"
#include "runtime/pserver/background_thread.h"
#include "runtime/pserver/job_seed.h"
#include "runtime/pserver/plan_receiver.h"
#include "runtime/pserver/pserver_node.h"
#include "runtime/transport/access.h"
#include "runtime/transport/network.h"

namespace blockmap {
namespace {

// About a millisecond of work.
constexpr int64_t kSliceElementsOfAThread = int64_t{1} << 20;
// Enough batches to keep a GPU's lanes busy.
constexpr int64_t kSliceElementsOfAGpu = int64_t{1} << 23;
// Each can decrypt more than 10 Gbit/s, and takes three open files.
constexpr int64_t kMaxIoThreads = 16;

absl::Status CheckAndLog(const PserverOptions& options, const BlockMap& map) {
  RETURN_IF_ERROR(CheckPserverOptions(options, map));
  LogBlockMap(ProcessId::Pserver(options.index).Name(), map);
  return absl::OkStatus();
}

absl::StatusOr<pserver::PserverPlan> ReadOwnPlan(const PserverOptions& options) {
  const JobOptions& job = options.job;
  pserver::PserverPlan share;
  ASSIGN_OR_RETURN(share.map, ReadJobMap(job));
  RETURN_IF_ERROR(CheckAndLog(options, share.map));
  const std::string stem = PserverStem(options.index);
  ASSIGN_OR_RETURN(share.programs.main, ReadPlanProgram(job.plan, share.map, stem));
  ASSIGN_OR_RETURN(share.programs.startup,
                   ReadPlanProgram(job.plan, share.map, stem + kStartupSuffix));
  return share;
}

bool Saves(const CheckpointOptions& options, const BlockMap& map) {
  return !options.folder.empty() &&
         (!options.only_for_tables || FindPserverOnlyTable(map) != nullptr);
}

absl::Status Serve(const PserverOptions& options, const std::string& endpoint, int threads,
                   pserver::PserverSettings settings, update::Shard& shard,
                   transport::JobSequence* jobs, Reporter& reporter) {
  const BlockMap& map = shard.map();
  const std::string role = ProcessId::Pserver(options.index).Name();
  ASSIGN_OR_RETURN(const std::unique_ptr<PserverLog> step_log,
                   PserverLog::Open(role, options.log_every, options.metrics));
  ASSIGN_OR_RETURN(Trace trace, Trace::Open(options.job.trace, role, map.trainers + options.index,
                                            server::TrackNames(map.trainers)));
  std::optional<RowProfile> profile;
  if (!options.job.profile.empty()) {
    ASSIGN_OR_RETURN(profile,
                     RowProfile::Open(options.job.profile, map, options.index, shard.arena()));
    settings.profile = &*profile;
  }
  pserver::BackgroundThread background;
  settings.background = &background;
  pserver::PserverNode process(settings, shard, *step_log, trace, reporter);
  connection::Node& node = process.node();
  const int64_t peers = map.trainers + (options.index == 0 ? std::ssize(map.pservers) - 1 : 1);
  const transport::NetworkOptions links = {
      .memory = shard.arena_memory().descriptor(),
      .io_threads = static_cast<int>(std::min<int64_t>({threads, peers, kMaxIoThreads})),
      .is_pserver = true,
      .jobs = jobs};
  ASSIGN_OR_RETURN(std::unique_ptr<transport::Network> network,
                   transport::Network::Start(node, links));
  if (const absl::Status status = network->Listen(endpoint, peers); status.ok()) {
    reporter.Info(
        absl::StrCat("listening on ", endpoint, " for ", Counted(map.trainers, "trainer")));
    reporter.Listening();
    if (process.dials_coordinator()) network->Dial(0, map.pservers[0]);
  } else {
    network->Call([&] { node.Fail(status); });
    if (settings.files != nullptr) settings.files->Cancel();
  }
  background.PostTo(*network, node);
  if (options.status_board != nullptr) {
    options.status_board->Post(
        [&](wire::Status& status) { network->CallBriefly([&] { process.FillStatus(status); }); });
  }
  network->WaitUntil([&] { return node.is_over() || EndedScript().has_value(); });
  // A worker that the script has forked may keep its socket open. The server then decides as for
  // any trainer that is gone: it completes the last save if that had finished, and else fails.
  if (const std::optional<pid_t> script = EndedScript()) network->HangUpOn(*script);
  network->WaitUntil([&] { return node.is_over(); });
  if (settings.files != nullptr) settings.files->Cancel();
  background.Finish();
  if (options.status_board != nullptr) options.status_board->Post({});
  network.reset();

  process.server().FlushLog();
  trace.Write(map);
  if (profile) profile->Write();
  RETURN_IF_ERROR(*node.outcome());
  reporter.Info("every trainer has left after " + Counted(process.server().steps(), "step"));
  return absl::OkStatus();
}

absl::Status RunJob(const PserverOptions& options, pserver::PserverPlan plan,
                    transport::JobSequence* jobs, Reporter& reporter) {
  const bool saves = Saves(options.checkpoints, plan.map);
  if (saves && options.watches_signals) WatchSaveSignals();
  const BlockMap& map = plan.map;
  const std::string& endpoint =
      options.listen.empty() ? map.pservers[options.index] : options.listen;
  RETURN_IF_ERROR(transport::CheckIsGuarded(options.job, endpoint));
  const int threads = options.threads > 0 ? options.threads : UsableCores();
  const std::unique_ptr<kernels::Device> device =
      options.gpu ? kernels::MakeGpuDevice(*options.gpu) : kernels::MakeCpuDevice(threads);
  std::optional<TensorFile> initial_values;
  if (!options.init.empty()) {
    ASSIGN_OR_RETURN(initial_values, OpenInitialValues(options.init, map));
  }
  pserver::PserverSettings settings = {
      options.job, options.index, options.staleness,
      options.gpu ? kSliceElementsOfAGpu : kSliceElementsOfAThread * threads,
      DescribeStart(options.seed.value_or(0), initial_values)};
  settings.has_init_file = initial_values.has_value();
  settings.watches_dismissal = options.watches_signals;
  uint64_t seed = options.seed.value_or(plan.default_seed.value_or(options.default_seed));
  if (saves && !options.seed) seed = pserver::SavedSeed(options.checkpoints).value_or(seed);
  ASSIGN_OR_RETURN(const std::unique_ptr<update::Shard> shard,
                   update::Shard::Create(
                       map, options.index, std::exchange(plan.programs.main, {}),
                       {.seed = seed,
                        .shareable = options.job.transport == Transport::kAuto,
                        .startup = &plan.programs.startup,
                        .max_resident_bytes = options.checkpoints.memory_bytes,
                        .warn = [&](const std::string& message) { reporter.Warning(message); }},
                       *device));
  if (shard->arena().blocks.empty()) reporter.Info("idle: this pserver owns no block");
  const auto initialize = [&]() -> absl::Status {
    const std::optional<TensorFile> given = std::exchange(initial_values, {});
    return shard->Initialize(plan.programs.startup, given ? &*given : nullptr);
  };
  std::optional<server::ShardFiles> files;
  std::unique_ptr<coordinator::CheckpointFolder> folder;
  if (saves) {
    RETURN_IF_ERROR(checkpoint::CheckIsFolderForCheckpoints(options.checkpoints.folder));
    if (options.index == 0) {
      ASSIGN_OR_RETURN(folder, coordinator::CheckpointFolder::Claim(options.checkpoints, map,
                                                                    FileSystem::Real(), reporter));
    }
    settings.folder = folder.get();
    settings.files = &files.emplace(
        server::ShardFiles::Settings{options.checkpoints, options.index, threads, initialize},
        *shard, FileSystem::Real(), reporter);
    if (options.watches_signals) settings.take_save_request = TakeSaveRequest;
  } else {
    RETURN_IF_ERROR(initialize());
    RETURN_IF_ERROR(shard->MoveToDevice());
  }
  return Serve(options, endpoint, threads, settings, *shard, jobs, reporter);
}

// Trainer 0 sends the plan of each.
absl::Status RunJobsOfScript(const PserverOptions& options, Reporter& reporter) {
  const std::string& endpoint =
      options.listen.empty() ? options.job.pservers.at(options.index) : options.listen;
  RETURN_IF_ERROR(transport::CheckIsGuarded(options.job, endpoint));
  for (transport::JobSequence jobs;;) {
    ASSIGN_OR_RETURN(std::optional<pserver::PserverPlan> plan,
                     pserver::AwaitPlan(options.job, options.index, endpoint, jobs, reporter));
    if (!plan) {
      if (jobs.is_released() || !options.is_restartable) return absl::OkStatus();
      return absl::UnavailableError("trainer 0 has vanished after it closed a job");
    }
    ASSIGN_OR_RETURN(plan->map, MapOfJob(std::move(plan->map), options.job));
    RETURN_IF_ERROR(CheckAndLog(options, plan->map));
    PserverOptions own = options;
    std::filesystem::path& folder = own.checkpoints.folder;
    if (!folder.empty()) folder = FolderOfJob(folder, jobs.job());
    RETURN_IF_ERROR(RunJob(own, *std::move(plan), &jobs, reporter));
    if (!jobs.Advance()) return absl::OkStatus();
    if (options.watches_signals) StopWatchingSaveSignals();
  }
}

}  // namespace

absl::Status CheckPserverOptions(const PserverOptions& options, const BlockMap& map) {
  if (options.index < 0 || options.index >= std::ssize(map.pservers)) {
    return BadInput("the plan has ", Counted(std::ssize(map.pservers), "pserver"),
                    ", so none has index ", options.index, "; indexes count from 0");
  }
  if (options.staleness && map.mode != Mode::kAsync) {
    return BadInput("--staleness needs a plan made with --mode async");
  }
  if (options.staleness.value_or(0) < 0 || options.threads < 0) {
    return BadInput("--staleness and --threads cannot be negative");
  }
  for (const Variable& variable : map.variables) {
    if (!variable.hashing || options.gpu == nullptr) continue;
    return BadInput("the hashed table ", Quote(variable.name),
                    " lives in the host's memory, so its pservers cannot use --device cuda");
  }
  const CheckpointOptions& saving = options.checkpoints;
  if (saving.folder.empty() && (saving.every || saving.resume || !saving.continue_from.empty())) {
    return BadInput("--checkpoint-every, --resume and --continue-from need --checkpoints FOLDER");
  }
  if (!saving.continue_from.empty() && !options.init.empty()) {
    return BadInput("--continue-from replaces all that --init would give; leave one out");
  }
  return absl::OkStatus();
}

absl::Status RunPserver(const PserverOptions& options) {
  const std::unique_ptr<Reporter> reporter =
      MakeProcessReporter(ProcessId::Pserver(options.index).Name());
  // One that waits for its plan has nothing to save, and may just die of SIGTERM.
  if (options.job.plan.empty()) return RunJobsOfScript(options, *reporter);
  const CheckpointOptions& saving = options.checkpoints;
  if (!saving.folder.empty() && !saving.only_for_tables && options.watches_signals)
    WatchSaveSignals();
  ASSIGN_OR_RETURN(pserver::PserverPlan plan, ReadOwnPlan(options));
  return RunJob(options, std::move(plan), /*jobs=*/nullptr, *reporter);
}

absl::Status CheckPserverCanRun(const BlockMap& map, const Program& main, const Program& startup) {
  return update::Shard::CheckCanRun(map, main, startup);
}

}  // namespace blockmap

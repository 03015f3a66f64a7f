#include "runtime/pserver/pserver.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "base/log.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/folder.h"
#include "plan/log_line.h"
#include "plan/map_json.h"
#include "runtime/job/dismissal.h"
#include "runtime/job/options.h"
#include "runtime/pserver/background_thread.h"
#include "runtime/pserver/plan_receiver.h"
#include "runtime/pserver/pserver_node.h"
#include "runtime/pserver/share_factory.h"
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
  ASSIGN_OR_RETURN(share.source, ReadPlanSource(job.plan, share.map));
  return share;
}

std::string EndpointOf(const PserverOptions& options, const std::vector<std::string>& pservers) {
  return options.listen.empty() ? pservers.at(options.index) : options.listen;
}

// Callers of this host get whatever is behind this descriptor, which follows the pserver's share.
absl::StatusOr<FileDescriptor> OfferedMemory(const PserverOptions& options,
                                             const pserver::Share* share) {
  if (options.job.transport != Transport::kAuto) return FileDescriptor(-1);
  ASSIGN_OR_RETURN(const Mapping none, Mapping::Shareable(0));
  const Mapping& memory = share != nullptr ? share->shard->arena_memory() : none;
  FileDescriptor offered(fcntl(memory.descriptor(), F_DUPFD_CLOEXEC, 0));
  if (offered.get() < 0) return FileError("share", "this pserver's memory", errno);
  return offered;
}

// Without a share it joins a job that is running.
absl::Status Serve(const PserverOptions& options, std::optional<pserver::Charter> charter,
                   std::unique_ptr<pserver::Share> share, transport::JobSequence* jobs,
                   Reporter& reporter) {
  const std::vector<std::string> pservers = share ? share->map.pservers : options.job.pservers;
  const std::string endpoint = EndpointOf(options, pservers);
  const int trainers = share ? share->map.trainers : options.job.trainers.value_or(1);
  const int threads = pserver::ThreadsOf(options);
  const std::string role = ProcessId::Pserver(options.index).Name();
  ASSIGN_OR_RETURN(const std::unique_ptr<PserverLog> step_log,
                   PserverLog::Open(role, options.log_every, options.metrics));
  ASSIGN_OR_RETURN(Trace trace, Trace::Open(options.job.trace, role, trainers + options.index,
                                            server::TrackNames(trainers)));
  ASSIGN_OR_RETURN(const FileDescriptor memory, OfferedMemory(options, share.get()));
  pserver::BackgroundThread background;
  pserver::PserverSettings settings = {
      .job = options.job,
      .index = options.index,
      .staleness = options.staleness,
      .slice_elements = options.gpu ? kSliceElementsOfAGpu : kSliceElementsOfAThread * threads,
      .has_init_file = !options.init.empty(),
      .memory_bytes = options.checkpoints.memory_bytes,
      .background = &background,
      .make_share =
          [&](BlockMap map, const pserver::Charter& job, bool is_resize) {
            if (jobs != nullptr) jobs->JoinAt(job.job);
            return pserver::MakeEmptyShare(options, std::move(map), job, is_resize, reporter);
          },
      .offer_memory =
          [&](int descriptor) {
            if (descriptor >= 0) dup3(descriptor, memory.get(), O_CLOEXEC);
          },
      .watches_dismissal = options.watches_signals};
  if (options.watches_signals) settings.take_save_request = TakeSaveRequest;
  const bool may_coordinate = options.index == 0 || !share || share->map.replicas > 1;
  const int64_t peers = trainers + (may_coordinate ? std::ssize(pservers) - 1 : 1);
  pserver::PserverNode process(settings, std::move(charter), std::move(share), *step_log, trace,
                               reporter);
  connection::Node& node = process.node();
  const transport::NetworkOptions links = {
      .memory = memory.get(),
      .io_threads = static_cast<int>(
          std::clamp<int64_t>(std::min<int64_t>(threads, peers), 1, kMaxIoThreads)),
      .is_pserver = true,
      .jobs = jobs};
  ASSIGN_OR_RETURN(std::unique_ptr<transport::Network> network,
                   transport::Network::Start(node, links));
  if (const absl::Status status = network->Listen(endpoint, peers); status.ok()) {
    reporter.Info(absl::StrCat("listening on ", endpoint, " for ",
                               options.joins ? "a job to join" : Counted(trainers, "trainer")));
    reporter.Listening();
    if (process.share() != nullptr && options.index == 0) {
      reporter.NewEpoch(wire::kFirstEpoch, BlockMapJson(process.share()->map), {});
    }
    network->Call([&] { process.Begin(); });
  } else {
    network->Call([&] { node.Fail(status); });
    if (process.share() != nullptr && process.share()->files) process.share()->files->Cancel();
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
  pserver::Share* const last = process.share();
  if (last != nullptr && last->files) last->files->Cancel();
  background.Finish();
  if (options.status_board != nullptr) options.status_board->Post({});
  network.reset();
  if (last == nullptr) return *node.outcome();
  last->server->FlushLog();
  trace.Write(last->map);
  if (last->profile) last->profile->Write();
  RETURN_IF_ERROR(*node.outcome());
  if (!process.membership().has_exited()) {
    reporter.Info("every trainer has left after " + Counted(last->server->steps(), "step"));
  }
  return absl::OkStatus();
}

absl::Status RunJob(const PserverOptions& options, pserver::PserverPlan plan,
                    transport::JobSequence* jobs, Reporter& reporter) {
  if (pserver::Saves(options.checkpoints, plan.map) && options.watches_signals) WatchSaveSignals();
  RETURN_IF_ERROR(transport::CheckIsGuarded(options.job, EndpointOf(options, plan.map.pservers)));
  ASSIGN_OR_RETURN(auto first,
                   pserver::MakeFirstShare(options, std::move(plan),
                                           jobs != nullptr ? jobs->job() : 0, reporter));
  return Serve(options, std::move(first.first), std::move(first.second), jobs, reporter);
}

// Trainer 0 sends the plan of each, but for one that this pserver joins while it is running.
absl::Status RunJobsOfScript(const PserverOptions& options, Reporter& reporter) {
  const std::string endpoint = EndpointOf(options, options.job.pservers);
  RETURN_IF_ERROR(transport::CheckIsGuarded(options.job, endpoint));
  transport::JobSequence jobs;
  if (options.joins) {
    if (options.watches_signals) WatchDismissal();
    if (options.watches_signals) WatchSaveSignals();
    jobs.JoinAt(0);
    RETURN_IF_ERROR(Serve(options, std::nullopt, nullptr, &jobs, reporter));
    if (jobs.job() == 0 || !jobs.Advance()) return absl::OkStatus();
    if (options.watches_signals) StopWatchingSaveSignals();
  }
  while (true) {
    ASSIGN_OR_RETURN(std::optional<pserver::PserverPlan> plan,
                     pserver::AwaitPlan(options.job, options.index, endpoint, jobs, reporter));
    if (!plan) {
      if (jobs.is_released() || !options.is_restartable) return absl::OkStatus();
      return absl::UnavailableError("trainer 0 has vanished after it closed a job");
    }
    ASSIGN_OR_RETURN(plan->map, MapOfJob(std::move(plan->map), options.job));
    RETURN_IF_ERROR(CheckAndLog(options, plan->map));
    RETURN_IF_ERROR(RunJob(options, *std::move(plan), &jobs, reporter));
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
  if (options.joins && map.mode != Mode::kSync) {
    return BadInput("--join is for sync mode, and the job has --mode async");
  }
  // A launcher cannot know the mode of a plan that a script will send.
  if (options.replaces_trainers && map.mode != Mode::kSync && !options.job.plan.empty()) {
    return BadInput(
        "--replace-trainers is for sync mode; with --mode async a trainer can always "
        "be started again");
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
  if (options.job.plan.empty() || options.joins) return RunJobsOfScript(options, *reporter);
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

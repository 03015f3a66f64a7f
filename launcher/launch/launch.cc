#include "launcher/launch/launch.h"

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <functional>
#include <iostream>
#include <random>

#include "absl/strings/match.h"
#include "base/hash.h"
#include "base/output_paths.h"
#include "base/status.h"
#include "base/text.h"
#include "launcher/job/engine.h"
#include "launcher/job/preflight.h"
#include "launcher/launch/default_checkpoints.h"
#include "launcher/launch/deployment.h"
#include "launcher/launch/log_folder.h"
#include "launcher/local/run_folder.h"
#include "launcher/process/shell.h"
#include "launcher/remote/agent.h"
#include "launcher/remote/rendezvous.h"
#include "launcher/remote/shares.h"
#include "launcher/remote/ssh.h"
#include "launcher/supervise/console_thread.h"
#include "launcher/supervise/log_files.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/metrics/trace_file.h"
#include "transpiler/replan.h"

namespace blockmap::launcher {
namespace {

JobEnd EndOf(const absl::Status& failure) {
  if (const int signal = SignalWatch::Interruption()) return EndBySignal(signal);
  return {.exit_status = absl::IsInvalidArgument(failure) ? kBadInputStatus : 1,
          .cause = std::string(failure.message())};
}

absl::StatusOr<SshHosts> ReadHosts(const LaunchJob& job) {
  const JobOptions& limits = job.options.pserver.job;
  return SshHosts::Read(job.options.hosts, job.pservers, job.trainers,
                        {job.options.ssh, limits.connect_timeout, limits.failure_timeout});
}

absl::Status CheckSizes(const Cluster& cluster) {
  for (const Node& node : cluster) {
    const size_t count = node.share.pservers.size() + node.share.trainers.size();
    if (count > kMaxLocalProcesses) {
      return BadInput("one machine runs at most ", kMaxLocalProcesses, " processes, not ", count,
                      "; ask for fewer, or use more machines");
    }
  }
  return absl::OkStatus();
}

// For this machine alone, or with the tasks that have gathered.
absl::Status GiveShares(const LaunchJob& job, Cluster& cluster) {
  if (!job.options.only.empty()) {
    const absl::StatusOr<Share> share = ParseShare(job.options.only, job.pservers, job.trainers);
    cluster[0].share = share.value_or(Share());
    return InContext("--only", share.status());
  }
  if (std::ssize(cluster) > job.pservers + job.trainers) {
    return BadInput("there are ", cluster.size(), " tasks for ", Counted(job.pservers, "pserver"),
                    " and ", Counted(job.trainers, "trainer"), "; start one for each, or fewer");
  }
  ASSIGN_OR_RETURN(const std::vector<Share> shares,
                   ShareOut(std::vector<ShareRequest>(cluster.size()), job.pservers, job.trainers));
  for (size_t node = 0; node < cluster.size(); ++node) cluster[node].share = shares[node];
  return absl::OkStatus();
}

// The first trainer's, or the first pserver's for a launcher that has no trainer.
std::string ShownLog(const Cluster& cluster) {
  for (const Node& node : cluster) {
    if (!node.share.trainers.empty()) return LogName(Role::kTrainer, node.share.trainers[0]);
  }
  return LogName(Role::kPserver, cluster[0].share.pservers[0]);
}

void Say(ConsoleThread& console, absl::string_view message) {
  console.Add(MakeEvent(Event::Kind::kInfo, "launch", message));
}

class Launcher {
 public:
  Launcher(LaunchJob job, Cluster& cluster) : job_(std::move(job)), cluster_(cluster) {}

  absl::StatusOr<JobEnd> Run() {
    if (job_.options.hosts.empty()) {
      RETURN_IF_ERROR(GiveShares(job_, cluster_));
    } else {
      ASSIGN_OR_RETURN(hosts_, ReadHosts(job_));
      cluster_ = hosts_->nodes();
    }
    RETURN_IF_ERROR(CheckSizes(cluster_));
    RETURN_IF_ERROR(UseDefaultCheckpoints(job_, cluster_));
    ASSIGN_OR_RETURN(LogFolder folder, LogFolder::Claim(job_, cluster_[0].share));
    LogEcho echo(job_.options.log_dir / ShownLog(cluster_));
    ConsoleThread console([&](std::span<const Event> events) {
      for (const Event& event : events) std::cerr << LogLineOf(event);
      echo.CopyNewsTo(std::cout);
    });
    const absl::StatusOr<JobEnd> result = RunAndReconnect(folder, console);
    JobEnd end = result.ok() ? *result : EndOf(result.status());
    if (const absl::Status status = folder.End(end); !status.ok()) {
      console.Add(MakeEvent(Event::Kind::kWarning, "launch", status.message()));
    }
    return end;
  }

 private:
  // A lost host needs a new connection, and with it new ports.
  absl::StatusOr<JobEnd> RunAndReconnect(LogFolder& folder, ConsoleThread& console) {
    for (int64_t restarts = 0;;) {
      if (hosts_) {
        ASSIGN_OR_RETURN(cluster_, hosts_->Connect(cluster_, /*is_patient=*/restarts > 0));
      }
      ASSIGN_OR_RETURN(const JobEnd end, RunOnCluster(folder, console, restarts));
      if (!hosts_ || !end.has_lost_a_host || end.interruption != 0 ||
          end.restarts >= job_.options.max_restarts) {
        return end;
      }
      Say(console, RestartNotice(end, job_.options.max_restarts));
      DismissAgents(cluster_, end.exit_status);
      restarts = end.restarts + 1;
    }
  }

  absl::StatusOr<JobEnd> RunOnCluster(LogFolder& folder, ConsoleThread& console, int64_t restarts) {
    const LaunchOptions& options = job_.options;
    Deployment deployment(job_, cluster_);
    std::random_device random;
    RETURN_IF_ERROR(deployment.Reserve(HashText(uint64_t{random()} << 32 | random())));
    const bool resumes = restarts > 0 || IsRequeued(std::getenv);
    if (restarts == 0) RETURN_IF_ERROR(Preflight(deployment, resumes));
    RETURN_IF_ERROR(folder.Begin(job_, deployment.endpoints()));
    const std::filesystem::path& trace = options.pserver.job.trace;
    if (restarts == 0 && !trace.empty()) RETURN_IF_ERROR(StartTraceFile(trace));
    RETURN_IF_ERROR(deployment.Distribute(folder.files()));
    const std::vector<Command> commands = deployment.Commands(resumes, restarts);
    const auto trainer =
        std::ranges::find_if(commands, [](const Command& each) { return !each.pserver; });
    Supervision supervision = SupervisionOf(deployment, folder, console);
    supervision.saves = [&] { return commands.front().pserver && deployment.Saves(); };
    supervision.earlier_restarts = restarts;
    Say(console, absl::StrCat("starting ", Counted(trainer - commands.begin(), "pserver"), " and ",
                              Counted(commands.end() - trainer, "trainer"), ", with logs in ",
                              Quote(options.log_dir.string())));
    if (restarts == 0 && !job_.saved_by_default.empty()) {
      Say(console, absl::StrCat(job_.saved_by_default, " will be saved in ", CheckpointsText(),
                                "; --checkpoints names another folder, which all pservers must ",
                                "share, and --no-checkpoints saves nothing"));
    }
    ASSIGN_OR_RETURN(JobEnd end, SuperviseJob(commands, options.pserver.job, supervision));
    while (HasRefusedLayout(end)) {
      Say(console, absl::StrCat(end.cause, "; the trainers may bring a plan of their own, so the ",
                                "job goes back to its first layout"));
      layout_ = first_layout_;
      is_layout_untried_ = false;
      supervision.earlier_restarts = end.restarts;
      ASSIGN_OR_RETURN(const std::vector<Command> again,
                       supervision.restart_commands(end.restarts));
      ASSIGN_OR_RETURN(end, SuperviseJob(again, options.pserver.job, supervision));
    }
    if (end.has_lost_a_host) RETURN_IF_ERROR(AdoptLayout(deployment, console).status());
    ExplainStop(deployment, end);
    if (!job_.saved_by_default.empty()) {
      if (const std::optional<SavedPoint> newest = deployment.NewestCheckpoint()) {
        Say(console, absl::StrCat(newest->Text(), " is saved in ", CheckpointsText()));
      }
      deployment.RemoveUnusedFolder();
    }
    return end;
  }

  // A command can name a plan in ways that no launcher sees, so only a start shows whether the
  // trainers can follow a resize.
  bool HasRefusedLayout(const JobEnd& end) const {
    return is_layout_untried_ && end.exit_status > 0 && end.exit_status < kSignalStatus &&
           end.interruption == 0 && !end.has_lost_a_host;
  }

  Supervision SupervisionOf(Deployment& deployment, LogFolder& folder, ConsoleThread& console) {
    const LaunchOptions& options = job_.options;
    Supervision supervision = {.rules = {.stop_timeout = options.pserver.job.failure_timeout,
                                         .grace = options.grace,
                                         .stops_on_usr1 = options.stops_on_usr1,
                                         .max_bytes = options.max_bytes,
                                         .max_restarts = options.max_restarts}};
    // A launcher with a part of the job hears only of the epochs that its own pservers coordinate.
    if (options.only.empty()) supervision.folder = options.log_dir;
    supervision.restart_commands = [&](int64_t restarts) -> absl::StatusOr<std::vector<Command>> {
      deployment.KillStrays();
      ASSIGN_OR_RETURN(const bool has_changed, AdoptLayout(deployment, console));
      if (has_changed) {
        RETURN_IF_ERROR(folder.Begin(job_, deployment.endpoints()));
        RETURN_IF_ERROR(deployment.Distribute(folder.files()));
      }
      return deployment.Commands(true, restarts);
    };
    if (job_.has_our_pservers()) {
      supervision.joiner = std::bind_front(&Deployment::JoinerCommand, &deployment);
    }
    supervision.log = [&](const std::string& message) { Say(console, message); };
    supervision.on_event = [&, shown_log = options.log_dir / ShownLog(cluster_)](
                               const Command& command, const Event& event) {
      if (event.kind == Event::Kind::kAllTrainersJoined) is_layout_untried_ = false;
      const bool is_news =
          event.kind == Event::Kind::kWarning || event.kind == Event::Kind::kNotice;
      if (is_news && command.pserver && command.log != shown_log) console.Add(event);
    };
    supervision.on_epoch = [&](const JobEpoch& epoch) {
      if (!job_.has_our_pservers()) return;
      if (!first_layout_) first_layout_ = epoch.map;
      if (epoch.number > 1) layout_ = epoch.map;
      if (const absl::Status status = folder.Follow(epoch.map.pservers); !status.ok()) {
        console.Add(MakeEvent(Event::Kind::kWarning, "launch", status.message()));
      }
    };
    return supervision;
  }

  // The job starts again with the pservers that a resize has given it. Returns whether it has
  // others now, or another plan.
  absl::StatusOr<bool> AdoptLayout(Deployment& deployment, ConsoleThread& console) {
    const std::optional<BlockMap> layout = std::exchange(layout_, std::nullopt);
    if (!layout || !job_.options.only.empty()) return false;
    const bool has_new_plan = job_.plan && job_.plan->map.fingerprint != layout->fingerprint;
    if (!has_new_plan && layout->pservers == deployment.endpoints()) return false;
    if (job_.command_names_plan()) {
      Say(console, "the trainers' command names the plan, so a restart goes back to that layout");
      return false;
    }
    RETURN_IF_ERROR(deployment.Adopt(layout->pservers));
    is_layout_untried_ = layout->fingerprint != first_layout_->fingerprint;
    job_.pservers = static_cast<int>(layout->pservers.size());
    if (!job_.endpoints.empty()) job_.endpoints = deployment.endpoints();
    if (has_new_plan) {
      ASSIGN_OR_RETURN(job_.plan, RebuildPlan(job_.plan->source, *layout));
    }
    return true;
  }

  // The last of the refusals that come before any file is changed.
  absl::Status Preflight(Deployment& deployment, bool resumes) {
    earlier_checkpoint_ = deployment.NewestCheckpoint();
    if (!resumes) RETURN_IF_ERROR(CheckCheckpointsAreOwn());
    RETURN_IF_ERROR(CheckTracePath(job_.options.pserver.job.trace));
    for (const Command& command : deployment.Commands(resumes)) {
      RETURN_IF_ERROR(CheckCanWriteFile(command.log));
    }
    return deployment.Preflight(resumes);
  }

  // For a job that saves.
  std::string CheckpointsText() const {
    const Node& node = *FirstPserversNode(cluster_);
    const std::string path =
        Quote((node.folder / job_.options.pserver.checkpoints.folder).string());
    return job_.options.hosts.empty() ? path : absl::StrCat(path, " on ", node.name);
  }

  // Pserver 0 refuses them too, but a restart before it has done so would resume from them. With
  // --only they may be from the launchers that started earlier.
  absl::Status CheckCheckpointsAreOwn() const {
    const CheckpointOptions& saving = job_.options.pserver.checkpoints;
    if (!earlier_checkpoint_ || saving.resume || !job_.options.only.empty()) {
      return absl::OkStatus();
    }
    return BadInput(Quote(saving.folder.string()), " holds checkpoints, up to ",
                    earlier_checkpoint_->Text(),
                    "; add --resume to go on from there, or give another folder");
  }

  // A batch script requeues on SIGUSR1's status, and would do so for ever if the job got nowhere.
  void ExplainStop(Deployment& deployment, JobEnd& end) const {
    if (job_.options.stops_on_usr1 && end.exit_status == kSignalStatus + SIGUSR1 &&
        end.interruption == 0) {
      end.exit_status = 1;
    }
    // Only the launcher of pserver 0 knows when the save is over.
    const std::vector<int>& own = cluster_[0].share.pservers;
    const bool sees_save = job_.options.only.empty() || (!own.empty() && own[0] == 0);
    if (end.interruption == 0 || !sees_save || !deployment.Saves()) return;
    const std::optional<SavedPoint> newest = deployment.NewestCheckpoint();
    const auto progress = [](const SavedPoint& at) { return std::pair(at.job, at.label.step); };
    if (newest && (!earlier_checkpoint_ || progress(*earlier_checkpoint_) != progress(*newest))) {
      absl::StrAppend(&end.cause, "; ");
      if (!job_.saved_by_default.empty()) {
        absl::StrAppend(&end.cause, "--checkpoints ",
                        ShellWord(job_.options.pserver.checkpoints.folder.string()), " ");
      }
      absl::StrAppend(&end.cause, "--resume goes on from ", newest->Text());
      return;
    }
    absl::StrAppend(&end.cause, ", and has no new checkpoint");
    if (end.interruption == SIGUSR1) end.exit_status = 1;
  }

  LaunchJob job_;
  Cluster& cluster_;
  std::optional<SshHosts> hosts_;
  std::optional<SavedPoint> earlier_checkpoint_;
  std::optional<BlockMap> layout_;  // Of this start's last epoch, unless that is its first.
  std::optional<BlockMap> first_layout_;
  bool is_layout_untried_ = false;  // It is a resize's, and the trainers have yet to start on it.
};

// Only rank 0 checks the job, so that one task speaks of a fault.
absl::StatusOr<JobEnd> RunAsSupervisor(LaunchOptions options,
                                       const std::optional<Rendezvous>& rendezvous,
                                       Cluster& cluster) {
  NewFolders folders;
  if (rendezvous) {
    RETURN_IF_ERROR(folders.Create(rendezvous->folder));
    ASSIGN_OR_RETURN(cluster, GatherTasks(*rendezvous));
  }
  AddOwnFolderToPath();
  ASSIGN_OR_RETURN(LaunchJob job, CheckLaunch(std::move(options)));
  return Launcher(std::move(job), cluster).Run();
}

JobEnd RunTask(LaunchOptions options, Cluster& cluster) {
  std::optional<EngineTask> task;
  if (options.hosts.empty() && options.only.empty()) task = FindEngineTask(std::getenv);
  if (task && task->is_bound_by_default) UnbindFromCores();
  std::optional<Rendezvous> rendezvous;
  if (task && task->tasks > 1) {
    rendezvous = {*task, options.log_dir, options.interface, options.pserver.job.connect_timeout};
  }
  if (rendezvous && task->rank != 0) {
    const absl::StatusOr<int> status = ServeRankZero(*rendezvous);
    return status.ok() ? JobEnd{.exit_status = *status} : EndOf(status.status());
  }
  const SignalWatch signals;  // So that no signal leaves keys or daemons behind.
  const absl::StatusOr<JobEnd> end = RunAsSupervisor(std::move(options), rendezvous, cluster);
  return end.ok() ? *end : EndOf(end.status());
}

}  // namespace

JobEnd Launch(LaunchOptions options) {
  std::signal(SIGPIPE, SIG_IGN);  // The job goes on if the reader of its log has left.
  Cluster cluster(1);
  JobEnd end = RunTask(std::move(options), cluster);
  if (!end.cause.empty()) std::cerr << "blockmap: " + FailureText(end) + "\n";
  DismissAgents(cluster, end.exit_status);
  return end;
}

absl::StatusOr<std::string> DescribeLaunch(LaunchJob job) {
  Cluster cluster(1);
  if (job.options.hosts.empty()) {
    RETURN_IF_ERROR(GiveShares(job, cluster));
  } else {
    ASSIGN_OR_RETURN(const SshHosts hosts, ReadHosts(job));
    cluster = hosts.nodes();
  }
  RETURN_IF_ERROR(CheckSizes(cluster));
  RETURN_IF_ERROR(UseDefaultCheckpoints(job, cluster));
  Deployment deployment(job, cluster);
  deployment.UsePlaceholders();
  RETURN_IF_ERROR(deployment.Distribute(FilesOfLaunch(job, cluster[0].share)));
  std::vector<std::string> host_of;
  for (const auto role : {&Share::pservers, &Share::trainers}) {
    for (const Node& node : cluster)
      host_of.insert(host_of.end(), (node.share.*role).size(), node.name);
  }
  std::string text;
  auto host = host_of.begin();
  for (const Command& command : deployment.Commands(false)) {
    std::vector<std::string> words = {"env"};
    std::ranges::copy_if(command.variables, std::back_inserter(words),
                         [](const std::string& each) { return absl::StrContains(each, '='); });
    absl::StrAppend(&text, "# ", command.name, host->empty() ? "" : " on ", *host, "\n",
                    ShellLine(words), " \\\n    ", ShellLine(command.arguments), "\n");
    ++host;
  }
  return text;
}

}  // namespace blockmap::launcher

#include "launcher/launch/launch.h"

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <random>

#include "absl/strings/match.h"
#include "launcher/launch/deployment.h"
#include "launcher/launch/log_folder.h"
#include "launcher/log_files.h"
#include "launcher/remote/agent.h"
#include "launcher/remote/engine.h"
#include "launcher/remote/rendezvous.h"
#include "launcher/remote/shares.h"
#include "launcher/remote/ssh.h"
#include "launcher/shell.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/metrics/trace_file.h"
#include "transpiler/base/hash.h"
#include "transpiler/base/log.h"
#include "transpiler/base/status.h"
#include "transpiler/base/text.h"

namespace blockmap::launcher {
namespace {

void Say(const std::string& message) { Log("launch", message); }

JobEnd EndOf(const absl::Status& failure) {
  return {.exit_status = absl::IsInvalidArgument(failure) ? kBadInputStatus : 1,
          .cause = std::string(failure.message())};
}

absl::StatusOr<SshHosts> ReadHosts(const LaunchJob& job) {
  const JobOptions& limits = job.options.pserver.job;
  return SshHosts::Read(job.options.hosts, job.pservers, job.trainers,
                        {job.options.ssh, limits.connect_timeout, limits.failure_timeout});
}

absl::Status CheckSizes(const Team& team) {
  for (const Site& site : team) {
    const size_t count = site.share.pservers.size() + site.share.trainers.size();
    if (count > kMostLocalProcesses) {
      return BadInput("one machine runs at most ", kMostLocalProcesses, " processes, not ", count,
                      "; ask for fewer, or use more machines");
    }
  }
  return absl::OkStatus();
}

// For this machine alone, or with the tasks that have gathered.
absl::Status GiveShares(const LaunchJob& job, Team& team) {
  if (!job.options.only.empty()) {
    const absl::StatusOr<Share> share = ParseShare(job.options.only, job.pservers, job.trainers);
    team[0].share = share.value_or(Share());
    return InContext("--only", share.status());
  }
  if (std::ssize(team) > job.pservers + job.trainers) {
    return BadInput("there are ", team.size(), " tasks for ", Counted(job.pservers, "pserver"),
                    " and ", Counted(job.trainers, "trainer"), "; start one for each, or fewer");
  }
  ASSIGN_OR_RETURN(const std::vector<Share> shares,
                   ShareOut(std::vector<Wish>(team.size()), job.pservers, job.trainers));
  for (size_t site = 0; site < team.size(); ++site) team[site].share = shares[site];
  return absl::OkStatus();
}

std::optional<checkpoint::Label> NewestCheckpoint(const LaunchJob& job) {
  if (!job.saves()) return std::nullopt;
  const auto labels = checkpoint::List(job.options.pserver.checkpoints.folder);
  return labels.ok() && !labels->empty() ? std::optional(labels->front()) : std::nullopt;
}

class Launcher {
 public:
  Launcher(LaunchJob job, Team& team) : job_(std::move(job)), team_(team) {}

  absl::StatusOr<JobEnd> Run() {
    if (job_.options.hosts.empty()) {
      RETURN_IF_ERROR(GiveShares(job_, team_));
    } else {
      ASSIGN_OR_RETURN(hosts_, ReadHosts(job_));
      team_ = hosts_->sites();
    }
    RETURN_IF_ERROR(CheckSizes(team_));
    ASSIGN_OR_RETURN(LogFolder folder, LogFolder::Claim(job_, team_[0].share));
    const std::optional<checkpoint::Label> before = NewestCheckpoint(job_);
    const absl::StatusOr<JobEnd> result = RunOnEveryTeam(folder);
    JobEnd end = result.ok() ? *result : EndOf(result.status());
    ExplainStop(before, end);
    if (const absl::Status status = folder.End(end); !status.ok()) {
      Say(absl::StrCat("warning: ", status.message()));
    }
    return end;
  }

 private:
  // A lost host needs a new connection, and with it new ports.
  absl::StatusOr<JobEnd> RunOnEveryTeam(LogFolder& folder) {
    const std::filesystem::path& trace = job_.options.pserver.job.trace;
    if (!trace.empty()) RETURN_IF_ERROR(StartTraceFile(trace));
    for (int64_t restarts = 0;;) {
      if (hosts_) {
        ASSIGN_OR_RETURN(team_, hosts_->Connect(/*is_patient=*/restarts > 0));
      }
      ASSIGN_OR_RETURN(const JobEnd end, RunOnTeam(folder, restarts));
      if (!hosts_ || !end.has_lost_a_host || end.interruption != 0 ||
          end.restarts >= job_.options.most_restarts) {
        return end;
      }
      Say(RestartNotice(end, job_.options.most_restarts));
      DismissTeam(team_, end.exit_status);
      restarts = end.restarts + 1;
    }
  }

  absl::StatusOr<JobEnd> RunOnTeam(LogFolder& folder, int64_t restarts) {
    const LaunchOptions& options = job_.options;
    Deployment deployment(job_, team_);
    std::random_device random;
    RETURN_IF_ERROR(deployment.Reserve(HashText(uint64_t{random()} << 32 | random())));
    RETURN_IF_ERROR(folder.Begin(job_, deployment.endpoints()));
    RETURN_IF_ERROR(deployment.Distribute(folder.files()));
    const std::vector<Command> commands =
        deployment.Commands(restarts > 0 || IsRequeued(std::getenv));
    const std::vector<Command> restart_commands = deployment.Commands(true);
    const auto is_pserver = [](const Command& each) { return each.name.starts_with("pserver"); };
    const auto trainer = std::ranges::find_if_not(commands, is_pserver);
    LogEcho echo((trainer == commands.end() ? commands.front() : *trainer).log);
    const Supervision supervision = {.stop_timeout = options.pserver.job.failure_timeout,
                                     .grace = options.grace,
                                     .refresh = [&] { echo.CopyNewsTo(std::cout); },
                                     .saves = job_.saves() && is_pserver(commands.front()),
                                     .stops_on_usr1 = options.stops_on_usr1,
                                     .most_bytes = options.most_bytes,
                                     .most_restarts = options.most_restarts,
                                     .earlier_restarts = restarts,
                                     .restart_commands = restart_commands,
                                     .log = Say};
    Say(absl::StrCat("starting ", Counted(trainer - commands.begin(), "pserver"), " and ",
                     Counted(commands.end() - trainer, "trainer"), ", with logs in ",
                     Quote(options.log_dir.string())));
    return SuperviseJob(commands, options.pserver.job, supervision);
  }

  // A batch script requeues on SIGUSR1's status, and would do so for ever if the job got nowhere.
  void ExplainStop(const std::optional<checkpoint::Label>& before, JobEnd& end) const {
    if (job_.options.stops_on_usr1 && end.exit_status == kSignalStatus + SIGUSR1 &&
        end.interruption == 0) {
      end.exit_status = 1;
    }
    const bool sees_checkpoints = !hosts_ && job_.options.only.empty();
    if (end.interruption == 0 || !job_.saves() || !sees_checkpoints) return;
    const std::optional<checkpoint::Label> newest = NewestCheckpoint(job_);
    if (newest && (!before || before->step != newest->step)) {
      absl::StrAppend(&end.cause, "; --resume goes on from ", newest->Text());
      return;
    }
    absl::StrAppend(&end.cause, ", and has no new checkpoint");
    if (end.interruption == SIGUSR1) end.exit_status = 1;
  }

  LaunchJob job_;
  Team& team_;
  std::optional<SshHosts> hosts_;
};

// Only rank 0 checks the job, so that one task speaks of a fault.
absl::StatusOr<JobEnd> TakePart(LaunchOptions options, Team& team) {
  std::optional<EngineTask> task;
  if (options.hosts.empty() && options.only.empty()) task = FindEngineTask(std::getenv);
  if (task && task->is_bound_by_default) UnbindFromCores();
  if (task && task->tasks > 1) {
    const Rendezvous rendezvous = {*task, options.log_dir, options.interface,
                                   options.pserver.job.connect_timeout};
    if (task->rank != 0) {
      ASSIGN_OR_RETURN(const int exit_status, ServeRankZero(rendezvous));
      return JobEnd{.exit_status = exit_status};
    }
    ASSIGN_OR_RETURN(team, GatherTasks(rendezvous));
  }
  AddOwnFolderToPath();
  ASSIGN_OR_RETURN(LaunchJob job, CheckLaunch(std::move(options)));
  return Launcher(std::move(job), team).Run();
}

}  // namespace

JobEnd Launch(LaunchOptions options) {
  std::signal(SIGPIPE, SIG_IGN);  // The job goes on if the reader of its log has left.
  Team team(1);
  const absl::StatusOr<JobEnd> result = TakePart(std::move(options), team);
  JobEnd end = result.ok() ? *result : EndOf(result.status());
  if (!end.cause.empty()) std::cerr << "blockmap: " + FailureText(end) + "\n";
  DismissTeam(team, end.exit_status);
  return end;
}

absl::StatusOr<std::string> DescribeLaunch(const LaunchJob& job) {
  Team team(1);
  if (job.options.hosts.empty()) {
    RETURN_IF_ERROR(GiveShares(job, team));
  } else {
    ASSIGN_OR_RETURN(const SshHosts hosts, ReadHosts(job));
    team = hosts.sites();
  }
  RETURN_IF_ERROR(CheckSizes(team));
  Deployment deployment(job, team);
  deployment.Imagine();
  RETURN_IF_ERROR(deployment.Distribute(FilesOfLaunch(job, team[0].share)));
  std::vector<std::string> host_of;
  for (const auto role : {&Share::pservers, &Share::trainers}) {
    for (const Site& site : team)
      host_of.insert(host_of.end(), (site.share.*role).size(), site.name);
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

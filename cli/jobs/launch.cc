#include "launcher/launch/launch.h"

#include <algorithm>
#include <csignal>
#include <iostream>
#include <memory>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "cli/jobs/flags.h"
#include "cli/jobs/local_result.h"
#include "launcher/manifests/kubernetes.h"
#include "launcher/manifests/sbatch.h"
#include "launcher/process/shell.h"

namespace blockmap::cli {
namespace {

using Names = std::vector<std::string>;

Names NamesIn(absl::string_view list) { return absl::StrSplit(list, ' '); }

// Those that shape the script, and are not for its tasks.
constexpr const char* kScriptFlags =
    "--sbatch --name --time --save-before --pserver-resources --trainer-resources";

struct LaunchArguments {
  launcher::LaunchOptions options = {.ssh = "ssh"};
  std::string plan;
  std::string log_dir = "log";
  std::optional<int64_t> max_restarts = 0;
  std::string max_memory;
  std::string grace = "2s";
  bool dry_run = false;
  std::string hosts;
  SavingFlags saving;
  PserverFlags pserver;
  JobFlags job;

  std::string sbatch;
  std::string kubernetes;
  std::string name = "blockmap";
  std::string pserver_resources;
  std::string trainer_resources;
  std::string time;
  std::string save_before = "2m";
  launcher::KubernetesOptions pods;

  std::vector<std::vector<std::string>> given;

  void DeclareJob(Flags& flags);
  void DeclareBackEnds(Flags& flags);
  // The first of the list that was given, or nothing.
  std::string FirstGiven(absl::string_view list) const;
};

void LaunchArguments::DeclareJob(Flags& flags) {
  flags.Rest("COMMAND", options.command, "After --, what each trainer runs");
  flags.Text("--pservers,--servers,--server-num", options.pservers,
             "A count, or HOST:PORT,...; else the plan's count", Flags::kOptional);
  flags.Number("--trainers,--workers,--trainer-num,--worker-num", options.trainers, 1,
               "Else the plan's count", Flags::kOptional);
  flags.Text("--plan", plan, "Its folder. Without one, trainer 0 sends the pservers its own",
             Flags::kOptional);
  flags.Number("--replicas", options.replicas, 1,
               "The owners of each block; with 2 or more, a job outlives a pserver",
               Flags::kOptional);
  flags.Group("Your commands");
  flags.Repeated("--params", options.params, "KEY:VALUE,... for your commands, as --KEY VALUE");
  flags.Repeated("--trainer-params", options.trainer_params, "Override those for the trainers");
  flags.Repeated("--pserver-params", options.pserver_params, "And for a --pserver-command");
  flags.Text("--pserver-command", options.pserver_command,
             "A shell command in place of our pserver", Flags::kOptional);
  flags.Repeated("--env", options.env, "NAME=VALUE for every process, or NAME for this shell's");
  flags.Group("Supervision");
  flags.Text("--log-dir", log_dir, "For the logs, the bound plan and job.json", Flags::kOptional);
  flags.Number("--max-restarts", max_restarts, 0,
               "How often to go on after a process is killed or a host is lost", Flags::kOptional);
  flags.Text("--max-memory", max_memory, "Such as 16GiB. Fail the job if a process uses more",
             Flags::kOptional);
  flags.Text("--grace", grace, "How long a process has between SIGTERM and SIGKILL",
             Flags::kOptional);
  flags.Switch("--no-checkpoints", options.no_checkpoints,
               "Save nothing, not even a table that only the pservers hold");
  flags.Switch("--stop-on-usr1", options.stops_on_usr1, "On SIGUSR1 save, and exit with 138");
  flags.Switch("--dry-run", dry_run, "Print the commands, and start nothing");
}

void LaunchArguments::DeclareBackEnds(Flags& flags) {
  flags.Group("Several hosts");
  flags.Text("--hosts", hosts, "Run over ssh, on the hosts of this file", Flags::kOptional);
  flags.Text("--ssh", options.ssh, "The command that reaches a host", Flags::kOptional);
  flags.Text("--interface", options.interface, "The network interface for pservers to listen on",
             Flags::kOptional);
  flags.Text("--only", options.only, "Start only these, as in pserver:0,trainer:0-1",
             Flags::kOptional);
  flags.Group("Slurm and Kubernetes");
  flags.Text("--sbatch", sbatch, "Write this batch script for Slurm", Flags::kOptional);
  flags.Text("--time", time, "Its time limit, such as 8h", Flags::kOptional);
  flags.Text("--save-before", save_before, "How long before the limit it saves and is requeued",
             Flags::kOptional);
  flags.Text("--kubernetes", kubernetes, "Write manifests to this folder", Flags::kOptional);
  flags.Text("--image", pods.image, "The pods' image", Flags::kOptional);
  flags.Repeated("--volume", pods.volumes, "CLAIM:/PATH, to mount in every pod");
  flags.Switch("--allow-root", pods.allows_root, "For an image whose user is root");
  flags.Text("--name", name, "The job's, in the script or the manifests", Flags::kOptional);
  flags.Text("--pserver-resources", pserver_resources,
             "For each pserver there, as in cpus:8,memory:16GiB,partition:cpu", Flags::kOptional);
  flags.Text("--trainer-resources", trainer_resources, "For each trainer, as in gpus:1",
             Flags::kOptional);
}

std::string LaunchArguments::FirstGiven(absl::string_view list) const {
  const Names names = NamesIn(list);
  const auto found = std::ranges::find_if(
      given, [&](const Names& flag) { return std::ranges::count(names, flag[0]) > 0; });
  return found == given.end() ? "" : found->front();
}

// A flag that would do nothing is more likely a mistake than a request.
absl::Status CheckCombination(const LaunchArguments& arguments) {
  using Rule = std::pair<const char*, const char*>;
  for (const Names& flag : arguments.given) {
    const bool may_be_empty = flag[0].ends_with("params") || flag[0].ends_with("resources");
    if (flag.size() > 1 && flag[1].empty() && !may_be_empty) return BadInput(flag[0], " is empty");
  }
  for (const Rule& needs :
       {Rule{"--ssh", "--hosts"},
        {"--time --save-before", "--sbatch"},
        {"--save-before", "--checkpoints"},
        {"--image --volume --allow-root", "--kubernetes"},
        {"--name --pserver-resources --trainer-resources", "--sbatch --kubernetes"}}) {
    const std::string flag = arguments.FirstGiven(needs.first);
    if (flag.empty() || !arguments.FirstGiven(needs.second).empty()) continue;
    return BadInput(flag, " needs ", absl::StrJoin(NamesIn(needs.second), " or "));
  }
  for (const Rule& excludes :
       {Rule{"--hosts", "--only --sbatch --kubernetes"},
        {"--sbatch", "--only --kubernetes --dry-run"},
        {"--kubernetes",
         "--only --dry-run --interface --log-dir --max-memory --grace --stop-on-usr1 --trace"},
        {"--no-checkpoints",
         "--checkpoints --checkpoint-every --resume --continue-from --stop-on-usr1"},
        {"--pserver-command",
         "--checkpoints --checkpoint-every --keep --resume --continue-from --pserver-memory "
         "--write-profile --prometheus --replicas "
         "--staleness --threads --device --transport --seed --init --log-every --trace"}}) {
    const std::string other = arguments.FirstGiven(excludes.second);
    if (other.empty() || arguments.FirstGiven(excludes.first).empty()) continue;
    return BadInput(other, " has no use with ", excludes.first, "; leave one out");
  }
  return absl::OkStatus();
}

absl::StatusOr<launcher::LaunchOptions> OptionsOf(const LaunchArguments& arguments) {
  launcher::LaunchOptions options = arguments.options;
  options.plan = arguments.plan;
  options.log_dir = arguments.log_dir;
  options.hosts = arguments.hosts;
  options.max_restarts = *arguments.max_restarts;
  ASSIGN_OR_RETURN(options.max_bytes, BytesFlag("--max-memory", arguments.max_memory));
  ASSIGN_OR_RETURN(options.grace, DurationFlag("--grace", arguments.grace));
  // This machine need have no GPU.
  PserverFlags pserver = arguments.pserver;
  options.pservers_use_gpus = std::exchange(pserver.device, "cpu") == "cuda";
  ASSIGN_OR_RETURN(options.pserver, pserver.Options(arguments.job));
  RETURN_IF_ERROR(arguments.saving.AddTo(options.pserver.checkpoints));
  return options;
}

absl::StatusOr<launcher::BatchOptions> BatchOptionsOf(const LaunchArguments& arguments) {
  using std::chrono::seconds;
  launcher::BatchOptions options;
  if (!arguments.time.empty()) {
    ASSIGN_OR_RETURN(options.time, launcher::ParseTimeLimit(arguments.time));
  }
  ASSIGN_OR_RETURN(const auto lead, DurationFlag("--save-before", arguments.save_before));
  options.save_before = std::chrono::ceil<seconds>(lead);
  const Names own = NamesIn(kScriptFlags);
  std::ranges::copy_if(arguments.given, std::back_inserter(options.flags),
                       [&](const Names& flag) { return std::ranges::count(own, flag[0]) == 0; });
  return options;
}

absl::Status WriteForCluster(const LaunchArguments& arguments, const launcher::LaunchJob& job) {
  ASSIGN_OR_RETURN(const launcher::ClusterRequest request,
                   launcher::ParseClusterRequest(job, arguments.name, arguments.pserver_resources,
                                                 arguments.trainer_resources));
  if (arguments.sbatch.empty()) {
    RETURN_IF_ERROR(launcher::WriteManifests(job, request, arguments.pods, arguments.kubernetes));
    std::cout << "Start it with: kubectl apply -f " << launcher::ShellWord(arguments.kubernetes);
  } else {
    ASSIGN_OR_RETURN(const launcher::BatchOptions options, BatchOptionsOf(arguments));
    RETURN_IF_ERROR(launcher::WriteBatchScript(job, request, options, arguments.sbatch));
    std::cout << "Start it with: sbatch " << launcher::ShellWord(arguments.sbatch);
  }
  std::cout << '\n';
  return absl::OkStatus();
}

absl::Status Launch(const LaunchArguments& arguments) {
  RETURN_IF_ERROR(CheckCombination(arguments));
  ASSIGN_OR_RETURN(launcher::LaunchOptions options, OptionsOf(arguments));
  if (arguments.FirstGiven("--dry-run --sbatch --kubernetes").empty()) {
    const launcher::JobEnd end = launcher::Launch(std::move(options));
    if (end.interruption != 0 && end.interruption != SIGUSR1) DieOf(end.interruption);
    std::exit(end.exit_status);
  }
  ASSIGN_OR_RETURN(launcher::LaunchJob job, launcher::CheckLaunch(std::move(options)));
  if (!arguments.dry_run) return WriteForCluster(arguments, job);
  ASSIGN_OR_RETURN(const std::string commands, launcher::DescribeLaunch(std::move(job)));
  std::cout << commands;
  return absl::OkStatus();
}

}  // namespace

Run LaunchCommand(Flags& flags) {
  const auto arguments = std::make_shared<LaunchArguments>();
  arguments->DeclareJob(flags);
  arguments->DeclareBackEnds(flags);
  arguments->saving.DeclareFolder(flags);
  arguments->pserver.Declare(flags);
  arguments->job.Declare(flags);
  flags.Record(arguments->given);
  return [arguments] { return Launch(*arguments); };
}

}  // namespace blockmap::cli

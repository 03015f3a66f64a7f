#include "launcher/manifests/sbatch.h"

#include <algorithm>
#include <csignal>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/time/time.h"
#include "base/status.h"
#include "base/text.h"
#include "launcher/job/duration.h"
#include "launcher/manifests/own_file.h"
#include "launcher/process/shell.h"
#include "launcher/supervise/supervisor.h"

namespace blockmap::launcher {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

// Slurm may send its signal so much sooner than it was asked to.
constexpr std::chrono::seconds kSignalSlack = 60s;
constexpr std::chrono::seconds kMaxWarningTime(65'535);
// We take every partition to give a task that much unasked.
constexpr int64_t kMinDefaultMib = 256;

absl::Status Check(const LaunchJob& job, const BatchOptions& options) {
  if (std::ranges::count(job.options.command, ":") > 0) {
    return BadInput("srun would cut the command at its word ':'; put the command in a script");
  }
  if (!job.saves()) return absl::OkStatus();
  if (options.save_before > kMaxWarningTime) return BadInput("--save-before: give at most 18h");
  if (options.time && *options.time <= options.save_before + kSignalSlack) {
    return BadInput(
        "the job would be told to save as soon as it starts; give a --time of more than ",
        DurationText(options.save_before + kSignalSlack), ", or less --save-before");
  }
  return absl::OkStatus();
}

template <typename... Pieces>
std::string Directive(const Pieces&... pieces) {
  return absl::StrCat("#SBATCH ", pieces..., "\n");
}

// A second component inherits these.
std::string JobDirectives(const LaunchJob& job, const std::string& name,
                          const BatchOptions& options) {
  std::string text = Directive("--job-name=", name) + Directive("--open-mode=append");
  if (options.time) {
    const auto minutes = std::chrono::ceil<std::chrono::minutes>(*options.time).count();
    text += Directive(absl::StrFormat("--time=%d:%02d:00", minutes / 60, minutes % 60));
  }
  if (!job.saves()) return text;
  return text + Directive("--requeue") + Directive("--signal=USR1@", options.save_before.count());
}

std::string TaskDirectives(int tasks, const Resources& resources) {
  const int cpus = resources.cpus.value_or(1);
  std::string text = Directive("--ntasks=", tasks) + Directive("--cpus-per-task=", cpus);
  if (resources.memory_mib) {
    text += Directive("--mem-per-cpu=", (*resources.memory_mib + cpus - 1) / cpus, "M");
  }
  if (resources.gpus > 0) text += Directive("--gpus-per-task=", resources.gpus);
  for (const Param& param : resources.slurm) text += Directive(param.flag, "=", param.value);
  return text;
}

// The components of a heterogeneous job never share a node, and start only by backfill. So a plain
// job is better wherever what a trainer asks for suits a pserver too.
bool NeedsTwoComponents(const ClusterRequest& request) {
  Resources pserver = request.pserver;
  if (!request.is_pserver_memory_given &&
      pserver.memory_mib <= request.trainer.memory_mib.value_or(kMinDefaultMib)) {
    pserver.memory_mib = request.trainer.memory_mib;
  }
  return TaskDirectives(1, pserver) != TaskDirectives(1, request.trainer);
}

// A step that knew of its GPUs by task would show each task only its own, all as device 0. From
// Slurm 23.11 on, it would also learn of them as a trackable resource (TRES). A plain step does not
// inherit its job's CPUs for each task.
std::string SrunWords(const ClusterRequest& request) {
  const bool has_gpus = request.pserver.gpus + request.trainer.gpus > 0;
  const char* const forget_gpus =
      "unset CUDA_VISIBLE_DEVICES \"${!SLURM_GPUS_PER_TASK@}\" \"${!SLURM_TRES_PER_TASK@}\" "
      "\"${!SLURM_TRES_BIND@}\"\n";
  return absl::StrCat(has_gpus ? forget_gpus : "", "srun --kill-on-bad-exit=0 ",
                      NeedsTwoComponents(request)
                          ? "--het-group=0,1"
                          : absl::StrCat("--cpus-per-task=", request.trainer.cpus.value_or(1)));
}

std::string LaunchWords(const LaunchJob& job, const BatchOptions& options) {
  const fs::path executable = fs::read_symlink("/proc/self/exe").replace_filename("blockmap");
  std::string text = ShellLine({executable, "launch"}) + " \\\n";
  for (const std::vector<std::string>& flag : options.flags) {
    absl::StrAppend(&text, "    ", ShellLine(flag), " \\\n");
  }
  if (job.saves() && !job.options.stops_on_usr1) text += "    --stop-on-usr1 \\\n";
  return absl::StrCat(text, "    -- ", ShellLine(job.options.command), "\n");
}

}  // namespace

absl::StatusOr<std::chrono::seconds> ParseTimeLimit(const std::string& text) {
  const size_t dash = text.find('-');
  const std::vector<std::string> clock = absl::StrSplit(text.substr(dash + 1), ':');
  const bool is_slurms = clock.size() == 3;
  uint32_t days = 0;
  absl::Duration time;
  if ((dash != std::string::npos &&
       (!is_slurms || !absl::SimpleAtoi(text.substr(0, dash), &days))) ||
      !absl::ParseDuration(
          is_slurms ? absl::StrCat(clock[0], "h", clock[1], "m", clock[2], "s") : text, &time) ||
      (time += absl::Hours(24) * days) < absl::Seconds(1) || time > absl::Hours(24 * 365)) {
    return BadInput("--time: ", Quote(text),
                    " is not a time of up to a year; write it as 90m, 8h or 2-12:00:00");
  }
  return absl::ToChronoSeconds(time);
}

absl::Status WriteBatchScript(const LaunchJob& job, const ClusterRequest& request,
                              const BatchOptions& options, const fs::path& path) {
  RETURN_IF_ERROR(Check(job, options));
  std::string script = absl::StrCat(
      "#!/bin/bash\n# ", kOwnFileMark, ". The pservers come first, and then the trainers.\n",
      JobDirectives(job, request.name, options),
      NeedsTwoComponents(request)
          ? TaskDirectives(job.pservers, request.pserver) + Directive("hetjob") +
                TaskDirectives(job.trainers, request.trainer)
          : TaskDirectives(job.pservers + job.trainers, request.trainer),
      "\n", ShellLine({"cd", fs::current_path()}), " || exit\n", SrunWords(request), " ",
      LaunchWords(job, options));
  if (job.saves()) {
    absl::StrAppend(
        &script, "status=$?\n",
        "# It has saved and stopped before its time limit, and resumes when requeued.\n",
        "if ((status == ", kSignalStatus + SIGUSR1,
        ")); then scontrol requeue \"$SLURM_JOB_ID\"; fi\n", "exit \"$status\"\n");
  }
  return WriteOwnFile(path, script, fs::perms::all);
}

}  // namespace blockmap::launcher

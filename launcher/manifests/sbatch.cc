#include "launcher/manifests/sbatch.h"

#include <algorithm>
#include <csignal>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/time/time.h"
#include "launcher/duration.h"
#include "launcher/manifests/own_file.h"
#include "launcher/shell.h"
#include "launcher/supervisor.h"
#include "transpiler/base/status.h"
#include "transpiler/base/text.h"

namespace blockmap::launcher {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

// Slurm may send its signal so much sooner than it was asked to.
constexpr std::chrono::seconds kSignalSlack = 60s;
constexpr std::chrono::seconds kLongestWarning(65'535);

absl::Status Check(const LaunchJob& job, const BatchOptions& options) {
  if (std::ranges::count(job.options.command, ":") > 0) {
    return BadInput("srun would cut the command at its word ':'; put the command in a script");
  }
  if (!job.saves()) return absl::OkStatus();
  if (options.save_before > kLongestWarning) return BadInput("--save-before: give at most 18h");
  if (options.time && *options.time <= options.save_before + kSignalSlack) {
    return BadInput(
        "the job would be told to save as soon as it starts; give a --time of more than ",
        DurationText(options.save_before + kSignalSlack), ", or less --save-before");
  }
  return absl::OkStatus();
}

std::string Component(const LaunchJob& job, const std::string& name, int tasks,
                      const Resources& resources, const BatchOptions& options) {
  std::string text;
  const auto add = [&](const auto&... pieces) {
    absl::StrAppend(&text, "#SBATCH ", pieces..., "\n");
  };
  const int cpus = resources.cpus.value_or(1);
  add("--job-name=", name);
  add("--ntasks=", tasks);
  add("--cpus-per-task=", cpus);
  if (resources.memory_mib) add("--mem-per-cpu=", (*resources.memory_mib + cpus - 1) / cpus, "M");
  if (resources.gpus > 0) add("--gpus-per-task=", resources.gpus);
  for (const Param& param : resources.slurm) add(param.flag, "=", param.value);
  if (options.time) {
    const auto minutes = std::chrono::ceil<std::chrono::minutes>(*options.time).count();
    add(absl::StrFormat("--time=%d:%02d:00", minutes / 60, minutes % 60));
  }
  if (job.saves()) {
    add("--requeue");
    add("--signal=USR1@", options.save_before.count());
  }
  return text;
}

std::string Step(const LaunchJob& job, const BatchOptions& options) {
  const fs::path executable = fs::read_symlink("/proc/self/exe").replace_filename("blockmap");
  std::string text = absl::StrCat("srun --het-group=0,1 --gpu-bind=none --kill-on-bad-exit=0 ",
                                  ShellLine({executable, "launch"}), " \\\n");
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
      Component(job, request.name, job.pservers, request.pserver, options),
      "#SBATCH --open-mode=append\n#SBATCH hetjob\n",
      Component(job, request.name, job.trainers, request.trainer, options), "\n",
      ShellLine({"cd", fs::current_path()}), " || exit\n", Step(job, options));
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

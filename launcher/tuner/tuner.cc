#include "launcher/tuner/tuner.h"

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_join.h"
#include "base/output_paths.h"
#include "base/status.h"
#include "base/temporary_folder.h"
#include "base/text.h"
#include "launcher/job/folder_lock.h"
#include "launcher/process/shell.h"
#include "launcher/tuner/best_folder.h"
#include "launcher/tuner/plans.h"
#include "launcher/tuner/session.h"
#include "runtime/tensors/file_system.h"

namespace blockmap::tuner {
namespace {

absl::StatusOr<Config> ReadConfig(const TuneOptions& options) {
  ASSIGN_OR_RETURN(const std::string text, ReadFileStart(options.config, kMaxConfigBytes + 1));
  absl::StatusOr<Config> config = ParseConfig(text);
  if (!config.ok()) return InContext(QuoteIfOdd(options.config.string()), config.status());
  if (config->best_folder.empty()) {
    config->best_folder = Workspace(options.config, options.out).default_best();
  }
  RETURN_IF_ERROR(CheckBestFolder(config->best_folder));
  return config;
}

// Only `transpile` and `launch` can judge their own flags, so they do before the first trial. It
// writes in the folder `staging` alone.
absl::StatusOr<Plans> Prepare(const Config& config, const std::filesystem::path& staging,
                              Runner& runner) {
  const std::filesystem::path log = staging / "command.log";
  ASSIGN_OR_RETURN(Plans plans, MakePlans(config, staging / "plans", log, runner));
  for (Words words : {TrialWords(config, 0, plans.folders[0], staging),
                      LaunchWords(config, config.best_stage, 0, plans.folders[0], staging)}) {
    words.insert(words.begin() + 1, "--dry-run");
    RETURN_IF_ERROR(runner.RunToSuccess(words, log));
  }
  return plans;
}

absl::Status DryRun(const Config& config, Runner& runner, std::ostream& out) {
  ASSIGN_OR_RETURN(const auto scratch, TemporaryFolder::Create());
  ASSIGN_OR_RETURN(const Plans plans, Prepare(config, scratch.path(), runner));
  const Problem problem = {config.space, config.rules, plans.forecasts};
  const Leaderboard leaderboard = Rank(problem, {});
  out << GoalText(config) << ":\n";
  for (Setting setting = 0; setting < config.space.size(); ++setting) {
    out << config.space.Text(setting) << ": " << VerdictText(leaderboard.settings[setting].verdict)
        << '\n';
  }
  const Words words = TrialWords(config, 0, config.program.empty() ? "" : "PLAN", "LOG_DIR");
  out << "A trial of the first: blockmap " << launcher::ShellLine(words) << '\n';
  return absl::OkStatus();
}

absl::StatusOr<Words> SearchAndConclude(const Config& config, const TuneOptions& options,
                                        Runner& runner, std::ostream& out) {
  const Workspace workspace(options.config, options.out);
  const absl::Status taken =
      BadInput("another search is running in ", Quote(workspace.folder().string()),
               "; wait for it, or give another --out");
  ASSIGN_OR_RETURN(const auto lock, launcher::FolderLock::Take(workspace.lock(), taken));
  for (const std::filesystem::path& result : {workspace.history(), workspace.report()}) {
    RETURN_IF_ERROR(CheckCanWriteFile(result));
  }
  FileSystem& disk = FileSystem::Real();
  RETURN_IF_ERROR(disk.Remove(workspace.staging()));  // A killed search's.
  RETURN_IF_ERROR(disk.CreateFolder(workspace.staging()));
  const absl::Cleanup remove_staging = [&] { disk.Remove(workspace.staging()).IgnoreError(); };
  ASSIGN_OR_RETURN(Plans plans, Prepare(config, workspace.staging(), runner));
  Session session(config, plans, workspace, runner);
  RETURN_IF_ERROR(options.starts_over ? session.StartOver()
                                      : session.Resume(options.retries_failed));
  RETURN_IF_ERROR(MovePlans(plans, workspace.plans()));
  const absl::Status searched = session.Search();

  const SearchResults results = session.results();
  out << absl::StrJoin(SummaryLines(results), "\n")
      << "\nHistory: " << QuoteIfOdd(workspace.history().string())
      << "\nReport: " << QuoteIfOdd(workspace.report().string())
      << "\nTrials' logs: " << QuoteIfOdd(workspace.trials().string()) << '\n';
  RETURN_IF_ERROR(searched);
  const std::optional<Setting> winner = results.leaderboard.leader();
  if (!winner) return WhyNoWinner(results);
  ASSIGN_OR_RETURN(Words command,
                   WriteBestFolder(config, *winner, runner, workspace.scratch_log()));
  out << "Command: " << QuoteIfOdd((config.best_folder / kBestScript).string()) << '\n';
  return config.runs_best ? command : Words();
}

}  // namespace

absl::StatusOr<TuneEnd> Tune(const TuneOptions& options, std::ostream& out) {
  ASSIGN_OR_RETURN(const Config config, ReadConfig(options));
  Runner runner(options.executable);
  absl::StatusOr<Words> command = Words();
  if (!options.is_dry_run) {
    command = SearchAndConclude(config, options, runner, out);
  } else if (const absl::Status status = DryRun(config, runner, out); !status.ok()) {
    command = status;
  }
  if (const int signal = runner.Interruption()) return TuneEnd{.interruption = signal};
  RETURN_IF_ERROR(command.status());
  return TuneEnd{.best_command = *command};
}

}  // namespace blockmap::tuner

#include "launcher/tuner/session.h"

#include <algorithm>
#include <utility>

#include "base/files.h"
#include "base/status.h"
#include "base/text.h"
#include "launcher/tuner/best_folder.h"
#include "launcher/tuner/history.h"
#include "launcher/tuner/metric.h"
#include "launcher/tuner/report.h"
#include "launcher/tuner/trial_run.h"
#include "runtime/metrics/figures.h"
#include "runtime/tensors/file_system.h"

namespace blockmap::tuner {
namespace {

const char* EndText(End end) {
  switch (end) {
    case End::kSettled:
      return "no setting is left that is worth a trial";
    case End::kTrialLimit:
      return "task_limit is reached; raise it to go on";
    case End::kTimeLimit:
      return "max_search_time is reached; raise it to go on";
    case End::kNothingRuns:
      return "giving up, since every trial has failed";
  }
  return "";
}

// Neither a kill nor a power cut leaves half a file.
absl::Status Replace(const std::filesystem::path& path, const std::string& text) {
  return WriteWhole(path, [&](const std::filesystem::path& partial) -> absl::Status {
    ASSIGN_OR_RETURN(const auto file, FileSystem::Real().Create(partial));
    RETURN_IF_ERROR(file->Write(std::as_bytes(std::span(text))));
    return file->Close(/*sync=*/true);
  });
}

absl::StatusOr<State> ReadStateLike(const State& ours, const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadFile(path));
  ASSIGN_OR_RETURN(State state, ParseState(text));
  // If nothing ran, the fault lay not with the settings, and has likely been mended.
  if (std::ranges::all_of(state.trials, &Trial::has_failed)) return ours;
  if (state.model_fingerprint != ours.model_fingerprint) {
    return BadInput("its trials are of another program, with the fingerprint ",
                    Quote(state.model_fingerprint), " and not ", Quote(ours.model_fingerprint));
  }
  if (state.job_fingerprint != ours.job_fingerprint) {
    return BadInput(
        "its trials had another command, script, metric, trainer count, measure_time or "
        "other arguments");
  }
  return state;
}

}  // namespace

Session::Session(const Config& config, const Plans& plans, const Workspace& workspace,
                 Runner& runner)
    : config_(config),
      plans_(plans),
      workspace_(workspace),
      runner_(runner),
      problem_{config.space, config.rules, plans.forecasts},
      state_{plans.model_fingerprint, JobFingerprint(config)} {}

absl::Status Session::Resume(bool retries_failed) {
  std::error_code absent;
  if (!std::filesystem::exists(workspace_.state(), absent)) return absl::OkStatus();
  absl::StatusOr<State> earlier = ReadStateLike(state_, workspace_.state());
  if (!earlier.ok()) {
    return BadInput("cannot resume from ", Quote(workspace_.state().string()), ": ",
                    earlier.status().message(),
                    "; give --start-over to discard it, or another --out");
  }
  state_ = *std::move(earlier);
  if (state_.trials.empty()) return StartOver();
  for (const Trial& trial : state_.trials) last_id_ = std::max(last_id_, trial.id);
  if (retries_failed)
    std::erase_if(state_.trials, [](const Trial& trial) { return !trial.metric; });
  display_.Say("resuming after " + Counted(std::ssize(results().trials), "trial"));
  return absl::OkStatus();
}

absl::Status Session::StartOver() {
  RETURN_IF_ERROR(FileSystem::Real().Remove(workspace_.state()));
  return FileSystem::Real().Remove(workspace_.trials());
}

absl::Status Session::Search() {
  display_.Say("searching " + GoalText(config_));
  while (true) {
    RETURN_IF_ERROR(Save());
    const SearchResults so_far = results();
    const std::variant<Candidate, End> step = NextStep(problem_, so_far.trials);
    if (const End* end = std::get_if<End>(&step)) {
      display_.Say(EndText(*end));
      return absl::OkStatus();
    }
    const absl::Status status = Try(std::get<Candidate>(step), so_far);
    if (absl::IsCancelled(status)) display_.Say("interrupted; the same command goes on from here");
    RETURN_IF_ERROR(status);
  }
}

absl::Status Session::Try(const Candidate& candidate, const SearchResults& before) {
  const int id = ++last_id_;
  const std::string name = absl::StrCat("trial ", id);
  const std::string setting = problem_.space.Text(candidate.setting);
  const std::optional<Setting> leader = before.leaderboard.leader();
  const std::string best =
      leader ? MetricText(before.leaderboard.settings[*leader].metric.value()) : "-";
  const auto show = [&](double seconds, std::optional<double> value) {
    display_.Show({name, ClockText(static_cast<int64_t>(seconds)),
                   absl::StrCat(QuoteIfOdd(config_.metric), " ", value ? MetricText(*value) : "-"),
                   "best " + best, setting});
  };
  const bool is_first = !std::exchange(is_warm_, true);
  const TrialRequest order = {
      .id = id,
      .candidate = candidate,
      .plan = plans_.folders[candidate.setting],
      .folder = workspace_.trial(id),
      .max_seconds = is_first ? config_.first_trial_seconds.value_or(config_.trial_seconds)
                              : config_.trial_seconds,
      .show = show};
  const absl::StatusOr<Trial> trial = RunTrial(config_, order, runner_);
  display_.Show({});
  RETURN_IF_ERROR(trial.status());
  state_.trials.push_back(*trial);
  const bool takes_the_lead =
      leader != candidate.setting && results().leaderboard.leader() == candidate.setting;
  display_.Say(absl::StrCat(name, candidate.purpose == Purpose::kRepeat ? ", a repeat: " : ": ",
                            setting, ": ", TrialText(*trial, config_.metric, config_.rules),
                            takes_the_lead ? ", the best so far" : ""));
  return absl::OkStatus();
}

absl::Status Session::Save() const {
  RETURN_IF_ERROR(Replace(workspace_.state(), StateJson(state_)));
  const SearchResults so_far = results();
  RETURN_IF_ERROR(Replace(workspace_.history(), HistoryCsv(so_far)));
  const std::optional<Setting> leader = so_far.leaderboard.leader();
  return Replace(workspace_.report(),
                 ReportHtml(so_far, leader ? BestCommandText(config_, *leader) : ""));
}

}  // namespace blockmap::tuner

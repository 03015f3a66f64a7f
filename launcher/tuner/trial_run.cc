#include "launcher/tuner/trial_run.h"

#include <chrono>
#include <csignal>

#include "absl/strings/ascii.h"
#include "base/status.h"
#include "base/text.h"
#include "launcher/supervise/job_end.h"
#include "launcher/supervise/log_files.h"
#include "launcher/tuner/metric.h"
#include "launcher/tuner/trial_logs.h"
#include "runtime/tensors/file_system.h"

namespace blockmap::tuner {
namespace {

constexpr const char* kLaunchLog = "launch.log";
constexpr size_t kMaxQuotedBytes = 300;

enum class Stop { kNone, kMeasuredEnough, kBehind, kOverdue };

// Follows the metric of a running trial, and says when to stop it.
class Watch {
 public:
  Watch(const Config& config, const TrialRequest& request)
      : config_(config), request_(request), log_(request.folder / config.metric_log) {}

  bool ShouldStop() {
    const size_t known = values_.size();
    log_.ReadNews([&](absl::string_view line) { Take(line); });
    const double now = Seconds();
    request_.show(now, values_.empty() ? std::nullopt : std::optional(values_.back()));
    if (known == 0) first_value_seconds_ = now;
    // Only a fresh value ends a measurement, so that a trial that hangs is never taken for done.
    if (values_.size() > known && values_.size() >= kFirstCurvePoint) {
      if (config_.measure_seconds && now - first_value_seconds_ >= *config_.measure_seconds) {
        stop_ = Stop::kMeasuredEnough;
      } else if (IsBehind()) {
        stop_ = Stop::kBehind;
      }
    }
    if (stop_ == Stop::kNone && now >= request_.max_seconds) stop_ = Stop::kOverdue;
    return stop_ != Stop::kNone;
  }

  // What a job logs while it is being stopped is no measure of it.
  const std::vector<double>& FinalValues() {
    if (stop_ == Stop::kNone) log_.ReadRest([&](absl::string_view line) { Take(line); });
    return values_;
  }

  Stop stop() const { return stop_; }
  double Seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;

  void Take(absl::string_view line) {
    if (const auto value = MetricValue(line, config_.metric)) values_.push_back(*value);
  }

  // Each look costs a sort and is a chance to err, so they grow rarer.
  bool IsBehind() {
    if (!request_.candidate.baseline || values_.size() < next_look_) return false;
    next_look_ = values_.size() + values_.size() / 4;
    return FallsBehind(*request_.candidate.baseline, values_);
  }

  const Config& config_;
  const TrialRequest& request_;
  const Clock::time_point start_ = Clock::now();
  LogReader log_;
  std::vector<double> values_;
  double first_value_seconds_ = 0;
  size_t next_look_ = 0;
  Stop stop_ = Stop::kNone;
};

std::string WithLastLine(const std::string& cause, const std::vector<std::string>& log) {
  if (log.empty()) return cause;
  return absl::StrCat(cause, ": ",
                      Quote(absl::StripAsciiWhitespace(log.back()).substr(0, kMaxQuotedBytes)));
}

void JudgeMetric(const Config& config, const std::vector<double>& values, Stop stop, Trial& trial) {
  trial.metric = Summary(values);
  if (trial.metric) {
    trial.outcome = stop == Stop::kBehind ? Outcome::kDropped : Outcome::kMeasured;
    trial.curve = MetricCurve(values);
  } else if (values.empty()) {
    trial.error =
        absl::StrCat(QuoteIfOdd(config.metric_log.string()), " has no value of ",
                     Quote(config.metric), "; see metric_cfg",
                     config.metric == "ips" ? ", or have the script call step(samples=n)" : "");
  } else {
    trial.error = absl::StrCat(Quote(config.metric),
                               " was NaN or infinite, or was written with a decimal comma");
  }
}

void Judge(const Config& config, const TrialRequest& request, int status, Watch& watch,
           Trial& trial) {
  const absl::StatusOr<TrialEnd> job = ReadTrialEnd(request.folder);
  if (job.ok()) {
    trial.peak_bytes = job->peak_bytes;
    trial.peak_is_pservers = job->peak_is_pservers;
  }
  const std::vector<double>& values = watch.FinalValues();
  // If a process had failed before, the job's status is that one's.
  const bool was_stopped = watch.stop() != Stop::kNone && job.ok() &&
                           job->exit_status == launcher::kSignalStatus + SIGTERM;
  if (watch.stop() == Stop::kOverdue) {
    trial.outcome = Outcome::kTimedOut;
    trial.error = absl::StrCat("it had not ended after ", request.max_seconds, " s, with ",
                               Counted(std::ssize(values), "value"), " of ", Quote(config.metric));
    if (!values.empty() && !config.measure_seconds) {
      trial.error += "; a command that runs on needs measure_time";
    }
  } else if (!job.ok()) {
    trial.error = WithLastLine(absl::StrCat("launch ended with status ", status),
                               launcher::LastLines(request.folder / kLaunchLog, 1));
  } else if (job->exit_status == 0 || was_stopped) {
    JudgeMetric(config, values, watch.stop(), trial);
  } else if (job->passed_the_cap) {
    trial.outcome = Outcome::kOutOfMemory;
    trial.killed_above_bytes = config.capacity_bytes.value_or(0);
    trial.error = absl::StrCat(job->peak_is_pservers ? "a pserver" : "a trainer",
                               " used more than max_mem_usage");
  } else {
    if (job->lacked_memory) trial.outcome = Outcome::kOutOfMemory;
    trial.error = WithLastLine(job->cause, job->log_end);
  }
}

}  // namespace

absl::StatusOr<Trial> RunTrial(const Config& config, const TrialRequest& request, Runner& runner) {
  RETURN_IF_ERROR(FileSystem::Real().Remove(request.folder));
  RETURN_IF_ERROR(FileSystem::Real().CreateFolder(request.folder));
  Words words = TrialWords(config, request.candidate.setting, request.plan, request.folder);
  if (config.capacity_bytes) {
    words.insert(words.begin() + 1, absl::StrCat("--max-memory=", *config.capacity_bytes));
  }
  Watch watch(config, request);
  ASSIGN_OR_RETURN(const int status, runner.Run(words, request.folder / kLaunchLog,
                                                [&] { return watch.ShouldStop(); }));
  Trial trial = {.id = request.id,
                 .values = config.space.ValuesOf(request.candidate.setting),
                 .seconds = watch.Seconds()};
  Judge(config, request, status, watch, trial);
  return trial;
}

}  // namespace blockmap::tuner

#include "launcher/local/progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "base/blame.h"
#include "base/text.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/metrics/figures.h"

namespace blockmap::launcher {
namespace {

using Json = nlohmann::ordered_json;
using Latest = MetricsFollower::Latest;

constexpr absl::string_view kEraseLine = "\r\x1b[K";

// JSON has no NaN, so the log writes null.
double Real(const Json& value) {
  return value.is_number() ? value.get<double>() : std::numeric_limits<double>::quiet_NaN();
}

void Absorb(const Json& line, Latest& latest) {
  constexpr int64_t kNone = 0;
  if (line.value("event", "") == "step") {
    latest.step = line.value("step", kNone);
    latest.total_steps = line.value("total_steps", kNone);
    latest.eta_seconds = line.value("eta_seconds", kNone);
    latest.loss = Real(line.value("loss", Json()));
    latest.ips = Real(line.value("ips", Json()));
    latest.samples = line.value("samples", kNone);
    latest.all_samples += latest.samples;
  } else if (line.value("event", "") == "evaluation") {
    latest.evaluated_samples = line.value("samples", kNone);
    latest.evaluation.clear();
    for (const auto& item : line.items()) {
      absl::string_view name = item.key();
      if (absl::ConsumePrefix(&name, "eval_")) {
        latest.evaluation.emplace_back(QuoteIfOdd(name), Real(item.value()));
      }
    }
  }
}

// Leaves out the figures that do not fit, since a line that wraps cannot be redrawn.
std::string ProgressLine(const Latest& trainer, double job_ips, int columns) {
  if (trainer.total_steps == 0) return "";
  const int width = std::min(columns / 5, 30);
  const double done = static_cast<double>(trainer.step) / static_cast<double>(trainer.total_steps);
  const int filled = static_cast<int>(width * std::clamp(done, 0.0, 1.0));
  std::vector<std::string> parts = {
      absl::StrCat("[", std::string(filled, '#'), std::string(width - filled, '.'), "]"),
      absl::StrCat("  ", trainer.step, "/", trainer.total_steps),
      "  eta " + ClockText(trainer.eta_seconds)};
  if (trainer.samples > 0) parts.push_back(absl::StrFormat("  loss %.4f", trainer.loss));
  // An evaluation's loss comes first and says least, so an accuracy gets the room before it.
  for (size_t left = trainer.evaluation.size(); left > 0; --left) {
    const auto& [name, value] = trainer.evaluation[left - 1];
    parts.push_back(absl::StrFormat("  eval %s %.4f", name, value));
  }
  parts.push_back(absl::StrFormat("  %.0f samples/s", job_ips));
  std::string line;
  for (const std::string& part : parts) {
    if (std::ssize(line) + std::ssize(part) < columns) line += part;
  }
  return line;
}

}  // namespace

const Latest& MetricsFollower::Update() {
  for (const std::string& text : lines_.NewLines()) {
    const Json line = Json::parse(text, nullptr, /*allow_exceptions=*/false);
    if (line.is_object()) Absorb(line, latest_);
  }
  return latest_;
}

Progress::Progress(const RunFolder& run, std::ostream& out)
    : run_(run),
      out_(out),
      trainer_(run.metrics(Role::kTrainer, 0)),
      pserver_(run.metrics(Role::kPserver, 0)) {}

// A process's failure is left out, since it may be another's doing. The job's end names the cause.
bool Progress::Shows(const Event& event) {
  const bool is_first_trainer = event.role == ProcessId::Trainer(0).Name();
  switch (event.kind) {
    case Event::Kind::kInfo:
    case Event::Kind::kProgress:
      return is_first_trainer;
    case Event::Kind::kNotice:
    case Event::Kind::kWaiting:  // Trainer 0 says nothing while it is the slow one.
    case Event::Kind::kWarning:
    case Event::Kind::kSaved:
      return is_first_trainer || event.role.starts_with("pserver ");
    default:
      return false;
  }
}

void Progress::Refresh(std::span<const Event> events, std::optional<int> columns) {
  std::string text;
  if (const int coordinator = coordinator_; std::exchange(followed_, coordinator) != coordinator) {
    pserver_ = MetricsFollower(run_.metrics(Role::kPserver, followed_));
  }
  for (const Event& event : events) {
    // All pservers wait for the same trainer.
    if (event.kind == Event::Kind::kWaiting && event.role != ProcessId::Trainer(0).Name() &&
        event.role != ProcessId::Pserver(followed_).Name()) {
      continue;
    }
    if (!columns || event.kind != Event::Kind::kProgress) text += LogLineOf(event);
  }
  if (columns) {
    const std::string line = ProgressLine(trainer_.Update(), pserver_.Update().ips, *columns);
    if (text.empty() && line == drawn_) return;
    text = absl::StrCat(kEraseLine, text, line);
    drawn_ = line;
  }
  out_ << text << std::flush;
}

void Progress::Finish() {
  if (!drawn_.empty()) out_ << '\n';
  drawn_.clear();
}

std::optional<int> TerminalColumns(int descriptor) {
  winsize size{};
  if (ioctl(descriptor, TIOCGWINSZ, &size) != 0 ||
      absl::NullSafeStringView(std::getenv("TERM")) == "dumb") {
    return std::nullopt;
  }
  return size.ws_col > 0 ? size.ws_col : 80;
}

std::string RunSummary(const RunFolder& run, int pservers, int trainers, double seconds,
                       bool was_unbroken) {
  int64_t steps = 0;
  int64_t samples = 0;
  Averager loss;
  std::string evaluation;
  for (int rank = 0; rank < trainers; ++rank) {
    MetricsFollower metrics(run.metrics(Role::kTrainer, rank));
    const Latest& latest = metrics.Update();
    steps = std::max(steps, latest.step);
    samples += latest.all_samples;
    const auto weight = static_cast<double>(latest.samples);
    if (weight > 0) loss.Add(latest.loss * weight, weight);
    for (const auto& [name, value] : latest.evaluation) {
      if (evaluation.empty()) {
        evaluation = "Evaluation on " + Counted(latest.evaluated_samples, "sample") + ":";
      }
      absl::StrAppendFormat(&evaluation, "%s %s %.6f", evaluation.back() == ':' ? "" : ",", name,
                            value);
    }
  }
  // Otherwise the logs lack some steps, or have them twice.
  std::string done =
      absl::StrFormat("Trained %s (%s)", Counted(steps, "step"), Counted(samples, "sample"));
  if (!was_unbroken)
    done = steps > 0 ? absl::StrCat("Trained up to step ", steps) : "Found no step left";
  std::string summary = absl::StrFormat("%s in %.2f s on %s and %s.\n", done, seconds,
                                        Counted(pservers, "pserver"), Counted(trainers, "trainer"));
  if (samples > 0) absl::StrAppendFormat(&summary, "Last training loss: %.6f\n", loss.Mean());
  if (!evaluation.empty()) absl::StrAppend(&summary, evaluation, "\n");
  absl::StrAppend(&summary, "Weights: ", QuoteIfOdd(run.weights().string()), "\n");
  if (const auto newest = checkpoint::Locate(run.checkpoints()); newest.ok()) {
    absl::StrAppend(&summary, "Checkpoint: ", QuoteIfOdd(newest->string()), "\n");
  }
  return summary;
}

}  // namespace blockmap::launcher

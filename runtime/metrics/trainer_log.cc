#include "runtime/metrics/trainer_log.h"

#include <utility>
#include <vector>

#include "base/status.h"
#include "runtime/metrics/figures.h"
#include "runtime/metrics/report.h"

namespace blockmap {
namespace {

class WindowedTrainerLog final : public TrainerLog {
 public:
  WindowedTrainerLog(MetricsWriter writer, int64_t total_steps)
      : writer_(std::move(writer)), total_steps_(total_steps) {}

  void Record(const TrainerStep& step) override {
    const auto samples = static_cast<double>(step.samples);
    if (step.samples > 0) window_.loss.Add(step.loss * samples, samples);
    window_.batch_cost.Add(step.batch_seconds);
    window_.reader_cost.Add(step.reader_seconds);
    window_.ips.Add(samples, step.batch_seconds);
    window_.samples += step.samples;
    ++window_.steps;
    last_ = step;
    if (writer_.IsDue(step.step)) Flush();
  }

  void RecordEvaluation(int64_t step, int64_t samples, std::span<const Metric> results) override {
    Flush();
    std::vector<Figure> figures = {{"step", step, ""},
                                   {"samples", samples, absl::StrCat("eval_samples: ", samples)}};
    // The prefix keeps a program's names apart from ours.
    for (const Metric& result : results) {
      figures.push_back(Decimal("eval_" + result.name, result.value, 6));
    }
    writer_.Write("evaluation", absl::StrCat("evaluation after step ", step, ", "), figures);
  }

  void Flush() override {
    if (window_.steps == 0) return;
    const int64_t eta = EtaSeconds(total_steps_ - last_.step, window_.batch_cost.Mean());
    std::vector<Figure> figures = {
        {"step", last_.step, absl::StrCat("step: ", last_.step, "/", total_steps_)},
        {"total_steps", total_steps_, ""},
    };
    if (last_.learning_rate > 0) figures.push_back(LearningRate(last_.learning_rate));
    if (window_.loss.has_mean()) figures.push_back(Decimal("loss", window_.loss.Mean(), 6));
    figures.push_back(Decimal("batch_cost", window_.batch_cost.Mean(), 5, " s"));
    figures.push_back(Decimal("reader_cost", window_.reader_cost.Mean(), 5, " s"));
    if (window_.ips.has_mean()) figures.push_back(SamplesPerSecond(window_.ips.Mean()));
    figures.push_back({"eta_seconds", eta, "eta: " + ClockText(eta)});
    figures.push_back({"samples", window_.samples, ""});
    figures.push_back({"bytes_in", last_.traffic.received_bytes, ""});
    figures.push_back({"bytes_out", last_.traffic.sent_bytes, ""});
    AddPeakMemory(figures);
    writer_.Write("step", "", figures);
    window_ = {};
  }

 private:
  struct Window {  // Since the last line.
    int64_t steps = 0;
    int64_t samples = 0;
    Averager loss;
    Averager batch_cost;
    Averager reader_cost;
    Averager ips;
  };

  MetricsWriter writer_;
  int64_t total_steps_;
  Window window_;
  TrainerStep last_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<TrainerLog>> TrainerLog::Open(std::string role, int64_t log_every,
                                                             int64_t total_steps,
                                                             const std::filesystem::path& metrics) {
  ASSIGN_OR_RETURN(MetricsWriter writer, MetricsWriter::Open(std::move(role), log_every, metrics));
  return std::make_unique<WindowedTrainerLog>(std::move(writer), total_steps);
}

}  // namespace blockmap

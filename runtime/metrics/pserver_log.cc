#include "runtime/metrics/pserver_log.h"

#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "runtime/metrics/figures.h"
#include "runtime/metrics/report.h"

namespace blockmap {
namespace {

Figure BytesByTrainer(const char* name, const std::vector<int64_t>& bytes) {
  return {name, bytes, absl::StrCat(name, ": [", absl::StrJoin(bytes, " "), "]")};
}

Figure SecondsByTrainer(const char* name, const std::vector<double>& seconds) {
  const auto format = [](std::string* text, double value) {
    absl::StrAppendFormat(text, "%.3f", value);
  };
  return {name, seconds, absl::StrCat(name, ": [", absl::StrJoin(seconds, " ", format), "] s")};
}

Figure AllRates(const std::vector<double>& rates) {
  const auto format = [](std::string* text, double rate) {
    absl::StrAppendFormat(text, "%.*f", DecimalsOfRate(rate, 6), rate);
  };
  return {"lrs", rates, absl::StrCat("lrs: [", absl::StrJoin(rates, " ", format), "]")};
}

class WindowedPserverLog final : public PserverLog {
 public:
  explicit WindowedPserverLog(MetricsWriter writer) : writer_(std::move(writer)) {}

  void Record(const PserverStep& step) override {
    window_.batch_cost.Add(step.seconds);
    window_.ips.Add(static_cast<double>(step.samples.value_or(0)), step.seconds);
    window_.samples += step.samples.value_or(0);
    window_.has_counts &= step.samples.has_value();
    ++window_.steps;
    step_ = step.step;
    if (!step.learning_rates.empty()) {
      learning_rates_.assign(step.learning_rates.begin(), step.learning_rates.end());
    }
    device_memory_ = step.device_memory;
    trainers_.assign(step.trainers.begin(), step.trainers.end());
    if (IsDue(step.step)) Flush();
  }

  bool IsDue(int64_t step) const override { return writer_.IsDue(step); }

  void Flush() override {
    if (window_.steps == 0) return;
    std::vector<int64_t> bytes_in;
    std::vector<int64_t> bytes_out;
    std::vector<double> waited;
    for (const TrainerTotals& trainer : trainers_) {
      bytes_in.push_back(trainer.bytes_in);
      bytes_out.push_back(trainer.bytes_out);
      waited.push_back(trainer.wait_seconds);
    }
    std::vector<Figure> figures = {{"step", step_, absl::StrCat("step: ", step_)}};
    if (!learning_rates_.empty()) figures.push_back(LearningRate(learning_rates_.front()));
    if (learning_rates_.size() > 1) figures.push_back(AllRates(learning_rates_));
    figures.push_back(Decimal("batch_cost", window_.batch_cost.Mean(), 5, " s"));
    if (window_.has_counts) {
      if (window_.ips.has_mean()) figures.push_back(SamplesPerSecond(window_.ips.Mean()));
      figures.push_back({"samples", window_.samples, ""});
    }
    figures.push_back(BytesByTrainer("bytes_in", bytes_in));
    figures.push_back(BytesByTrainer("bytes_out", bytes_out));
    figures.push_back(SecondsByTrainer("waited", waited));
    if (device_memory_) {
      AddPeakMemory(figures, device_memory_->reserved_bytes, device_memory_->allocated_bytes);
    } else {
      AddPeakMemory(figures);
    }
    writer_.Write("step", "", figures);
    window_ = {};
    learning_rates_.clear();
  }

 private:
  struct Window {  // Since the last line.
    int64_t steps = 0;
    int64_t samples = 0;
    bool has_counts = true;
    Averager batch_cost;
    Averager ips;
  };

  MetricsWriter writer_;
  Window window_;
  int64_t step_ = 0;
  std::vector<double> learning_rates_;  // Of the last update since the last line.
  std::optional<kernels::MemoryPeaks> device_memory_;
  std::vector<TrainerTotals> trainers_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<PserverLog>> PserverLog::Open(std::string role, int64_t log_every,
                                                             const std::filesystem::path& metrics) {
  ASSIGN_OR_RETURN(MetricsWriter writer, MetricsWriter::Open(std::move(role), log_every, metrics));
  return std::make_unique<WindowedPserverLog>(std::move(writer));
}

}  // namespace blockmap

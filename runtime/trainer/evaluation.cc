#include "runtime/trainer/evaluation.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "base/status.h"
#include "runtime/executor/elements.h"
#include "runtime/executor/shapes.h"

namespace blockmap {
namespace {

struct Classifier {
  absl::string_view type;
  const char* scores;
  const char* labels;
  // A score above it says yes. Without one, the highest score names the class.
  std::optional<double> threshold;
};
constexpr std::array<Classifier, 6> kClassifiers = {{
    {"softmax_with_cross_entropy", "Logits", "Label"},
    {"cross_entropy", "X", "Label"},
    {"cross_entropy2", "X", "Label"},
    {"sigmoid_cross_entropy_with_logits", "X", "Label", 0.0},
    {"log_loss", "Predicted", "Labels", 0.5},
    {"bce_loss", "X", "Label", 0.5},
}};

// Counts a loss op's right answers. The op has checked the shapes by then.
class AccuracyCount {
 public:
  explicit AccuracyCount(const Program& program) {
    int found = 0;
    for (const Op& op : program.top().ops) {
      const auto* kind = std::ranges::find(kClassifiers, op.type, &Classifier::type);
      if (kind == kClassifiers.end()) continue;
      op_ = ++found == 1 ? &op : nullptr;
      kind_ = kind;
    }
  }

  absl::Status AddBatch(Scope& scope) {
    if (op_ == nullptr) return absl::OkStatus();
    RETURN_IF_ERROR(Convert(scope[op_->Input(kind_->scores)], proto::VarType::FP64, scores_));
    RETURN_IF_ERROR(Convert(scope[op_->Input(kind_->labels)], proto::VarType::FP64, labels_));
    const auto* scores = scores_.data<double>();
    const auto* labels = labels_.data<double>();
    const auto ignored = static_cast<double>(op_->GetInt("ignore_index", -100));
    if (const std::optional<double> threshold = kind_->threshold) {
      for (int64_t i = 0; i < scores_.elements(); ++i) {
        if (labels[i] != ignored) Count((scores[i] > *threshold) == (labels[i] > 0.5));
      }
      return absl::OkStatus();
    }
    ASSIGN_OR_RETURN(const AroundAxis around,
                     SplitAtAxis(scores_.shape(), op_->GetInt("axis", -1)));
    const bool soft = op_->GetBool("soft_label");
    for (int64_t lane = 0; lane < around.lanes(); ++lane) {
      const double label = soft ? Highest(labels, around, lane) : labels[lane];
      if (soft || label != ignored) Count(Highest(scores, around, lane) == label);
    }
    return absl::OkStatus();
  }

  void Report(std::vector<Metric>& metrics) const {
    if (answers_ > 0) metrics.push_back({"accuracy", right_ / answers_});
  }

 private:
  static double Highest(const double* values, const AroundAxis& around, int64_t lane) {
    const double* first = values + around.LaneStart(lane);
    int64_t best = 0;
    for (int64_t i = 1; i < around.size; ++i) {
      if (first[i * around.inner] > first[best * around.inner]) best = i;
    }
    return static_cast<double>(best);
  }

  void Count(bool is_right) {
    ++answers_;
    if (is_right) ++right_;
  }

  const Op* op_ = nullptr;
  const Classifier* kind_ = nullptr;
  Tensor scores_;
  Tensor labels_;
  double answers_ = 0;
  double right_ = 0;
};

}  // namespace

absl::StatusOr<std::vector<Metric>> Evaluate(const Program& program, Replica& replica, Feed& feed,
                                             int64_t batch_size) {
  AccuracyCount accuracy(program);
  double loss_sum = 0;
  std::vector<int64_t> rows;
  for (int64_t done = 0; done < feed.samples(); done += std::ssize(rows)) {
    rows.resize(std::min(batch_size, feed.samples() - done));
    std::iota(rows.begin(), rows.end(), done);
    feed.Load(rows, replica.scope());
    RETURN_IF_ERROR(replica.Evaluate());
    loss_sum += replica.LossPerSample(std::ssize(rows)) * static_cast<double>(rows.size());
    RETURN_IF_ERROR(accuracy.AddBatch(replica.scope()));
  }
  std::vector<Metric> metrics = {{"loss", loss_sum / static_cast<double>(feed.samples())}};
  accuracy.Report(metrics);
  return metrics;
}

}  // namespace blockmap

// One trainer's run, apart from how it reaches the pservers.
#pragma once

#include <memory>
#include <optional>

#include "runtime/client/connect.h"
#include "runtime/job/terms.h"
#include "runtime/metrics/trainer_log.h"
#include "runtime/trainer/batches.h"
#include "runtime/trainer/feed.h"
#include "runtime/trainer/position.h"
#include "runtime/trainer/replica.h"
#include "runtime/trainer/trainer.h"

namespace blockmap {

class Training {
 public:
  // Checks all that can be checked alone, and writes nothing.
  static absl::StatusOr<Training> Prepare(const TrainerOptions& options);

  int64_t steps() const { return batches_->steps(); }
  Terms terms() const;
  // Of Position.
  std::string Order() const;

  // Once only. Ends with the client closed, or aborted with the failure.
  absl::Status Run(InnerClient& client, TrainerLog& log);

 private:
  absl::Status OpenData();
  absl::Status OpenEvaluationData();
  absl::Status FindPosition(const Client& client);
  TrainerState StateAt(Position position, const Client& client) const;
  absl::Status GiveState(Client& client);
  absl::Status MakeReplaceable(InnerClient& client);
  absl::Status TakeSteps(Client& client, TrainerLog& log);
  absl::Status EvaluateAfter(int64_t steps_done, TrainerLog& log);
  absl::Status RunToEnd(InnerClient& client, TrainerLog& log);

  TrainerOptions options_;
  TrainerPrograms programs_;
  std::unique_ptr<Replica> replica_;
  Feed data_;
  Feed evaluation_data_;  // Without samples if this trainer does not evaluate.
  std::unique_ptr<Batches> batches_;
  std::optional<TensorFile> initial_values_;
  Position position_;
};

}  // namespace blockmap

// A trainer's lines in the training log.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "blockmap/client.h"

namespace blockmap {

struct TrainerStep {
  int64_t step = 0;          // From 1.
  double learning_rate = 0;  // 0 if it is not known, as Client::learning_rate gives it.
  double loss = 0;           // Of this trainer's samples. Not read if it had none.
  double batch_seconds = 0;  // The whole step, `reader_seconds` included.
  double reader_seconds = 0;
  int64_t samples = 0;  // This trainer's.
  Traffic traffic;      // Totals, as Client::traffic gives them.
};

struct Metric {
  std::string name;  // Such as "loss" or "accuracy".
  double value = 0;
};

class TrainerLog {
 public:
  // `role` is "trainer 0". `metrics` may be empty.
  static absl::StatusOr<std::unique_ptr<TrainerLog>> Open(std::string role, int64_t log_every,
                                                          int64_t total_steps,
                                                          const std::filesystem::path& metrics);
  virtual ~TrainerLog() = default;

  // Writes a line on every `log_every`-th step, and allocates only then.
  virtual void Record(const TrainerStep& step) = 0;
  // Flushes, and writes the results of evaluating `samples` samples after `step` steps.
  virtual void RecordEvaluation(int64_t step, int64_t samples, std::span<const Metric> results) = 0;
  // Writes a line for the steps since the last one, if there are any.
  virtual void Flush() = 0;
};

}  // namespace blockmap

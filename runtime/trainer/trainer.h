// The built-in trainer as a whole: what `blockmap trainer` runs. docs/trainer.md is its manual.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "blockmap/client.h"

namespace blockmap {

// The learning rate is `rate` once `step` steps are done, until the next change.
struct RateChange {
  int64_t step = 0;
  double rate = 0;

  bool operator==(const RateChange&) const = default;
};

// Reads "0:0.1,100:0.01", with steps in ascending order. A bare "0.1" means "0:0.1".
absl::StatusOr<std::vector<RateChange>> ParseRateChanges(absl::string_view text);

struct TrainerOptions {
  JobOptions job;
  int rank = 0;

  // A safetensors file with a tensor for each input of the program, samples on axis 0.
  std::filesystem::path data;
  // False: every trainer is given the same `data`, and takes its part of each batch. True: `data`
  // is this trainer's alone, and may be empty for a trainer without samples.
  bool own_data = false;
  std::filesystem::path eval_data;  // If set, rank 0 evaluates on it after each epoch and the last.
  int64_t batch_size = 0;           // The whole job's.
  // Training ends at the first of these limits. Without either, it ends after one epoch.
  std::optional<int64_t> steps;
  std::optional<int64_t> epochs;
  bool shuffle = false;
  uint64_t seed = 0;           // For the shuffle, and for initializers whose own seed is 0.
  std::filesystem::path init;  // The pservers' file of initial values, for what trainers keep.
  std::vector<RateChange> learning_rates;  // Empty: the program's own rate.

  std::filesystem::path weights;  // If set, rank 0 writes the trained parameters there.
  bool watches_signals = false;   // With checkpoints: whether SIGUSR1 and SIGTERM ask for one.
  int64_t log_every = 10;
  std::filesystem::path metrics;  // If set, gets the log's figures as JSON Lines.
};

// Trains until this trainer's data or steps are used up, or the job fails. The trainer's own bad
// input gives kInvalidArgument. What CheckTrainerCanRun finds ends this process alone, before it
// connects, so it can be put right and started again. Any later failure is told to the others.
absl::Status RunTrainer(const TrainerOptions& options);

// Makes the checks of RunTrainer that need no pserver: the options, the plan's ops (all missing
// ones are named), and the files `data`, `eval_data` and `init`. Connects to nothing.
absl::Status CheckTrainerCanRun(const TrainerOptions& options);
// Likewise, and that it could go on from the position that a checkpoint's `notes` give.
absl::Status CheckTrainerCanResume(const TrainerOptions& options, const std::string& notes);

}  // namespace blockmap

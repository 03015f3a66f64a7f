// A whole job on this machine, with the built-in trainer: what `blockmap train` runs.
#pragma once

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"
#include "blockmap/transpile.h"
#include "launcher/local/local_job.h"
#include "runtime/pserver/pserver.h"
#include "runtime/trainer/trainer.h"

namespace blockmap::launcher {

struct LocalTraining {
  std::filesystem::path executable;  // blockmap itself.
  std::filesystem::path main_program;
  std::filesystem::path startup_program;
  TranspileOptions transpile;  // A count of pservers means free loopback ports.
  // For every process of the role. Its place in the job and the files it writes are filled in.
  PserverOptions pserver;
  TrainerOptions trainer;
  std::filesystem::path out;
  bool saves = true;
  bool starts_over = false;  // Earlier checkpoints are set aside, not refused.
  int64_t max_restarts = 0;
};

// Shows its progress on standard error. Fails if the job cannot start; whatever can be checked is
// checked before `out` is touched.
absl::StatusOr<LocalResult> TrainLocally(LocalTraining training);

}  // namespace blockmap::launcher

// A timed job on this machine: what `blockmap bench` runs.
#pragma once

#include <filesystem>
#include <string>

#include "launcher/local/local_job.h"
#include "runtime/bench/bench_trainer.h"

namespace blockmap::launcher {

struct LocalBench {
  std::filesystem::path executable;  // blockmap itself.
  bench::Workload workload;
  TranspileOptions transpile;
  PserverOptions pserver;  // Its `job` is for the trainers too.
};

// The summary is a JSON object on one line.
absl::StatusOr<LocalResult> BenchLocally(LocalBench bench);

// Runs in a trainer's process. Trainer 0 leaves its timings beside the plan.
absl::Status BenchAsTrainer(const bench::Workload& workload, const JobOptions& job, int rank);

}  // namespace blockmap::launcher

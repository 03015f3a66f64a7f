// One trainer of `blockmap bench`.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "blockmap/client.h"
#include "runtime/bench/workload.h"

namespace blockmap::bench {

struct Timings {
  std::vector<double> step_milliseconds;  // After the warm-up.
  int64_t bytes_in_a_step = 0;            // This trainer's, in both directions.
};

// A step includes writing the gradients, and for a table finding its distinct ids and adding up
// their rows. Trainer 0 fails unless every weight ends at the value that it should.
absl::StatusOr<Timings> RunBenchTrainer(const Workload& workload, const JobOptions& job, int rank);

}  // namespace blockmap::bench

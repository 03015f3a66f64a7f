// A pserver's lines in the training log.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "runtime/kernels/device.h"

namespace blockmap {

// Totals since the pserver started.
struct TrainerTotals {
  int64_t bytes_in = 0;
  int64_t bytes_out = 0;
  double wait_seconds = 0;  // From when the trainer was free to step until its last gradient came.
};

struct PserverStep {
  int64_t step = 0;                        // From 1.
  double seconds = 0;                      // Since the step before.
  std::optional<int64_t> samples;          // Absent if some trainer does not count them.
  std::span<const double> learning_rates;  // Empty if the step updated nothing.
  std::span<const TrainerTotals> trainers;
  std::optional<kernels::MemoryPeaks> device_memory;  // Logged in place of the host's.
};

class PserverLog {
 public:
  // `role` is "pserver 0". `metrics` may be empty.
  static absl::StatusOr<std::unique_ptr<PserverLog>> Open(std::string role, int64_t log_every,
                                                          const std::filesystem::path& metrics);
  virtual ~PserverLog() = default;

  // Writes a line on every `log_every`-th step, and allocates only then.
  virtual void Record(const PserverStep& step) = 0;
  virtual bool IsDue(int64_t step) const = 0;
  // Writes a line for the steps since the last one, if there are any.
  virtual void Flush() = 0;
};

}  // namespace blockmap

// Writes each figure twice, to the log for people and to a JSON Lines file for tools, so that the
// two cannot disagree.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "base/files.h"
#include "runtime/memory/usage.h"

namespace blockmap {

struct Figure {
  using Value = std::variant<int64_t, double, std::vector<int64_t>, std::vector<double>>;

  std::string key;  // In the JSON object.
  Value value;
  std::string text;  // In the log line, such as "lr: 0.001000". Empty: for tools only.
};

// "<name>: 0.01234<unit>", in plain decimals, which is all that Paddle's tuner can read.
Figure Decimal(const std::string& name, double value, int decimals, const char* unit = "");

Figure LearningRate(double rate);
Figure SamplesPerSecond(double speed);

// Appends max_mem_reserved and max_mem_allocated, by default the host's.
void AddPeakMemory(std::vector<Figure>& figures, int64_t reserved_bytes = PeakResidentBytes(),
                   int64_t allocated_bytes = PeakTensorBytes());

class MetricsWriter {
 public:
  // Appends to `metrics`, unless that is empty.
  static absl::StatusOr<MetricsWriter> Open(std::string role, int64_t log_every,
                                            const std::filesystem::path& metrics);

  bool IsDue(int64_t step) const { return step % log_every_ == 0; }
  // A file that fails is named in the log and given up: that is no reason to lose the training.
  void Write(const char* event, const std::string& lead, const std::vector<Figure>& figures);

 private:
  MetricsWriter(std::string role, int64_t log_every)
      : role_(std::move(role)), log_every_(log_every) {}

  std::string role_;
  int64_t log_every_;
  std::filesystem::path path_;
  std::optional<FileDescriptor> file_;
};

}  // namespace blockmap

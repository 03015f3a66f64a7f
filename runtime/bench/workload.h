// The models and ids that `blockmap bench` trains.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "plan/plan.h"

namespace blockmap::bench {

inline constexpr int64_t kTableWidth = 16;
inline constexpr int64_t kIdsInAStep = 26'624;
// A power of two, so that sums of updates are exact.
inline constexpr float kLearningRate = 1.0F / 1024;
inline constexpr int64_t kWarmUpSteps = 5;

struct Workload {
  std::string name;               // big, small, sparse or new-keys.
  std::string optimizer = "sgd";  // Or adam for the dense ones, and adagrad for new-keys.
  int64_t scale = 1;              // So many times the tensors, or the table's rows.
  int64_t steps = 30;             // After the warm-up.
  bool hashed = false;

  bool grows() const { return name == "new-keys"; }
  bool is_sparse() const { return name == "sparse" || grows(); }
  bool is_hashed() const { return hashed || grows(); }
  int64_t all_steps() const { return kWarmUpSteps + steps; }
  int64_t table_rows() const { return 1'000'000 * scale; }
};

// The loss is the sum of all weights, or of the rows that are looked up. They start at zero.
ProgramPair WorkloadPrograms(const Workload& workload);

// What a hashed table gets in place of an id: a number anywhere in 64 bits.
inline int64_t KeyOfId(int64_t id) {
  return static_cast<int64_t>(static_cast<uint64_t>(id) * 0x9E3779B97F4A7C15);
}

// Zipf ids with the exponent 1.1, whose popular ones are scattered over the table.
class IdSource {
 public:
  explicit IdSource(const Workload& workload);
  // Those of all of a trainer's steps, one step after another.
  std::vector<int64_t> IdsOf(int rank) const;

 private:
  int64_t count_;
  std::vector<int64_t> rows_;
};

}  // namespace blockmap::bench

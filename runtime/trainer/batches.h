// Which samples a trainer takes in each step. It follows from the step's number alone.
#pragma once

#include <cstdint>
#include <vector>

#include "runtime/trainer/trainer.h"

namespace blockmap {

// Where `index` goes in an order of 0 to `count` - 1 that `key` chooses. It needs no table, so a
// feed may have more samples than memory has room for.
int64_t ShuffledIndex(int64_t index, int64_t count, uint64_t key);

class Batches {
 public:
  // With own data, the batch must have a sample for each trainer.
  Batches(const TrainerOptions& options, int trainers, int64_t samples);

  int64_t steps() const { return steps_; }
  // No trainer of this feed ever takes a later sample.
  int64_t samples_used() const;
  // Steps count from 0.
  bool EndsEpoch(int64_t step) const { return (step + 1) % steps_per_epoch_ == 0; }
  int64_t RowCount(int64_t step) const;
  void Rows(int64_t step, std::vector<int64_t>& rows) const;

 private:
  int64_t samples_;
  int part_;  // This trainer's, of the `parts_` that share the feed.
  int parts_;
  int64_t batch_size_;  // Of all that share it.
  int64_t steps_per_epoch_ = 0;
  int64_t steps_ = 0;
  std::optional<uint64_t> shuffle_key_;
};

}  // namespace blockmap

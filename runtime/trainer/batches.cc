#include "runtime/trainer/batches.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <utility>

#include "plan/random.h"

namespace blockmap {
namespace {

constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max();

// The first parts take what is left over, so trainer 0 always has a sample.
int64_t PartStart(int64_t count, int parts, int part) {
  return count / parts * part + std::min<int64_t>(part, count % parts);
}

int64_t PartSize(int64_t count, int parts, int part) {
  return PartStart(count, parts, part + 1) - PartStart(count, parts, part);
}

}  // namespace

// A Feistel network permutes the numbers of an even count of bits. Applying it until the result is
// in range permutes the range (Black and Rogaway, "Ciphers with arbitrary finite domains").
int64_t ShuffledIndex(int64_t index, int64_t count, uint64_t key) {
  constexpr int kRounds = 8;
  const int half_bits = std::max<int>(2, (std::bit_width<uint64_t>(count - 1) + 1) / 2);
  const uint64_t mask = (uint64_t{1} << half_bits) - 1;
  auto value = static_cast<uint64_t>(index);
  do {
    uint64_t high = value >> half_bits;
    uint64_t low = value & mask;
    for (int round = 0; round < kRounds; ++round) {
      high = std::exchange(low, (high + RandomBits(key, low * kRounds + round)) & mask);
    }
    value = high << half_bits | low;
  } while (value >= static_cast<uint64_t>(count));
  return static_cast<int64_t>(value);
}

Batches::Batches(const TrainerOptions& options, int trainers, int64_t samples)
    : samples_(samples),
      part_(options.own_data ? 0 : options.rank),
      parts_(options.own_data ? 1 : trainers),
      batch_size_(options.own_data ? PartSize(options.batch_size, trainers, options.rank)
                                   : options.batch_size) {
  if (samples == 0) return;
  steps_per_epoch_ = (samples - 1) / batch_size_ + 1;
  const int64_t epochs = options.epochs.value_or(options.steps ? kUnlimited : 1);
  if (__builtin_mul_overflow(epochs, steps_per_epoch_, &steps_)) steps_ = kUnlimited;
  steps_ = std::min(steps_, options.steps.value_or(kUnlimited));
  if (options.shuffle)
    shuffle_key_ = RandomBits(~options.seed, options.own_data ? options.rank : 0);
}

int64_t Batches::samples_used() const {
  if (steps_ == 0) return 0;
  return shuffle_key_ || steps_ >= steps_per_epoch_ ? samples_ : steps_ * batch_size_;
}

int64_t Batches::RowCount(int64_t step) const {
  const int64_t batch_start = step % steps_per_epoch_ * batch_size_;
  return PartSize(std::min(batch_size_, samples_ - batch_start), parts_, part_);
}

void Batches::Rows(int64_t step, std::vector<int64_t>& rows) const {
  const int64_t batch_start = step % steps_per_epoch_ * batch_size_;
  const int64_t size = std::min(batch_size_, samples_ - batch_start);
  int64_t place = batch_start + PartStart(size, parts_, part_);
  rows.resize(RowCount(step));
  const uint64_t key = RandomBits(shuffle_key_.value_or(0), step / steps_per_epoch_);
  for (int64_t& row : rows) {
    row = shuffle_key_ ? ShuffledIndex(place, samples_, key) : place;
    ++place;
  }
}

}  // namespace blockmap

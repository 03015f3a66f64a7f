// Seeded models and layouts for property tests.
#pragma once

#include <random>

#include "blockmap/transpile.h"
#include "tests/support/models.h"

namespace blockmap::test {

class Dice {
 public:
  explicit Dice(int seed) : random_(seed) {}
  int64_t Below(int64_t end) { return static_cast<int64_t>(random_() % end); }
  bool OneIn(int count) { return Below(count) == 0; }
  // From 1 to 2^bits, with every magnitude as likely.
  int64_t Size(int bits) { return 1 + Below(int64_t{1} << Below(bits + 1)); }

 private:
  std::mt19937_64 random_;
};

// Some parameters have the optimizer `mystery`, which blockmap does not know.
ModelSpec RandomModel(Dice& dice);
TranspileOptions RandomOptions(Dice& dice);

}  // namespace blockmap::test

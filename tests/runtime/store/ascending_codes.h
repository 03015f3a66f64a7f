// Seeded batches of keys that are large enough to be spread over threads.
#pragma once

#include <cstdint>
#include <limits>
#include <vector>

#include "plan/random.h"

namespace blockmap::test {

// Picks about one in `one_in` of the numbers below `end`, in ascending order.
inline std::vector<int64_t> AscendingIds(uint64_t seed, int64_t end, int one_in) {
  std::vector<int64_t> ids;
  for (int64_t id = -1;;) {
    id += 1 + static_cast<int64_t>(RandomBits(seed, ids.size()) % (2 * one_in - 1));
    if (id >= end) return ids;
    ids.push_back(id);
  }
}

// Likewise picks from `keys` codes that are spread evenly over all shards.
inline std::vector<int64_t> AscendingCodes(uint64_t seed, int64_t keys, int one_in) {
  const uint64_t stride = std::numeric_limits<uint64_t>::max() / keys;
  std::vector<int64_t> codes = AscendingIds(seed, keys, one_in);
  for (int64_t& code : codes) code = static_cast<int64_t>((uint64_t{1} << 63) + code * stride);
  return codes;
}

}  // namespace blockmap::test

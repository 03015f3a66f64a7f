// Decides when a key of a hashed table gets a row.
#pragma once

#include <cstdint>

#include "base/hash.h"
#include "blockmap/block_map.h"
#include "plan/random.h"

namespace blockmap::update {

class AdmissionPolicy {
 public:
  AdmissionPolicy(const Variable& table, uint64_t seed)
      : min_sightings_(table.hashing->admit_after),
        probability_(table.hashing->admit_probability),
        seed_(StableHash(table.name + "@admission", seed)) {}

  // Whether every key gets its row with its first gradient.
  bool admits_all() const { return min_sightings_ <= 1 && probability_ >= 1; }

  // `sightings` counts the steps that have brought the key a gradient, including this one. The
  // answer depends only on the arguments and the seed, and so not on the layout or on threads.
  bool Admits(int64_t code, int64_t sightings) const {
    return sightings >= min_sightings_ &&
           (probability_ >= 1 || RandomFraction(RandomBits(seed_, code), sightings) < probability_);
  }

 private:
  int64_t min_sightings_;
  double probability_;
  uint64_t seed_;
};

}  // namespace blockmap::update

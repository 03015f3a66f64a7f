#include "base/hash.h"

#include <xxhash.h>

#include <bit>

#include "absl/strings/str_cat.h"

namespace blockmap {

static_assert(std::endian::native == std::endian::little, "numbers are hashed as they lie");

uint64_t StableHash(absl::string_view bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

std::string HashText(uint64_t hash) { return absl::StrCat(absl::Hex(hash, absl::kZeroPad16)); }

SequenceHash& SequenceHash::Add(absl::string_view bytes) {
  value_ = StableHash(bytes, value_ + 1);
  return *this;
}

SequenceHash& SequenceHash::Add(uint64_t number) {
  value_ = XXH3_64bits_withSeed(&number, sizeof number, value_);
  return *this;
}

}  // namespace blockmap

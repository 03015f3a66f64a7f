#include "base/hash.h"

#include <xxhash.h>

#include <bit>
#include <new>

#include "absl/strings/str_cat.h"

namespace blockmap {

static_assert(std::endian::native == std::endian::little, "numbers are hashed as they lie");

uint64_t StableHash(absl::string_view bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

std::string HashText(uint64_t hash) { return absl::StrCat(absl::Hex(hash, absl::kZeroPad16)); }

StreamHash::StreamHash(uint64_t seed)
    : state_(XXH3_createState(),
             [](void* state) { XXH3_freeState(static_cast<XXH3_state_t*>(state)); }) {
  if (state_ == nullptr) throw std::bad_alloc();
  XXH3_64bits_reset_withSeed(static_cast<XXH3_state_t*>(state_.get()), seed);
}

void StreamHash::Add(absl::string_view bytes) {
  XXH3_64bits_update(static_cast<XXH3_state_t*>(state_.get()), bytes.data(), bytes.size());
}

uint64_t StreamHash::value() const {
  return XXH3_64bits_digest(static_cast<XXH3_state_t*>(state_.get()));
}

SequenceHash& SequenceHash::Add(absl::string_view bytes) {
  value_ = StableHash(bytes, value_ + 1);
  return *this;
}

SequenceHash& SequenceHash::Add(uint64_t number) {
  value_ = XXH3_64bits_withSeed(&number, sizeof number, value_);
  return *this;
}

}  // namespace blockmap

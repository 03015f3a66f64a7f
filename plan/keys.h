// Where the keys of a hashed table belong. Checkpoints depend on it, so it never changes.
#pragma once

#include <cstdint>

#include "blockmap/block_map.h"

namespace blockmap {

// A key's code is the key with its bits mixed, by MurmurHash3's finalizer. That can be undone, so
// no two keys share a code. Codes are what travels and is indexed.
inline int64_t CodeOfKey(int64_t key) {
  auto bits = static_cast<uint64_t>(key);
  bits = (bits ^ bits >> 33) * 0xff51afd7ed558ccd;
  bits = (bits ^ bits >> 33) * 0xc4ceb9fe1a85ec53;
  return static_cast<int64_t>(bits ^ bits >> 33);
}

inline int64_t KeyOfCode(int64_t code) {
  auto bits = static_cast<uint64_t>(code);
  bits = (bits ^ bits >> 33) * 0x9cb4b2f8129337db;
  bits = (bits ^ bits >> 33) * 0x4f74430c22a54005;
  return static_cast<int64_t>(bits ^ bits >> 33);
}

// Ascending codes have ascending shards.
inline int64_t ShardOfCode(int64_t code) {
  static_assert(Hashing::kShards == 1 << 12);
  return (code >> 52) + Hashing::kShards / 2;
}

// What a key's place in a pserver's index takes at most.
inline constexpr int64_t kIndexBytes = 32;

inline constexpr int64_t kMaxKeyWidth = 4096;

// An export or an --init file has a hashed table's keys under its name and these.
inline constexpr const char* kKeysSuffix = "@keys";
inline constexpr const char* kEvictedSuffix = "@evicted";
// A delta has the changed rows of a large bounded table under its name and these.
inline constexpr const char* kIdsSuffix = "@ids";
inline constexpr const char* kRowsSuffix = "@rows";
// The scales of rows in 8 bits are under the name of those rows and this.
inline constexpr const char* kScalesSuffix = "@scales";

// Attributes that a table's configuration gives its optimizer op.
inline constexpr const char* kOwnRateAttribute = "blockmap_rate";
inline constexpr const char* kRowWiseAttribute = "blockmap_row_wise";
inline constexpr const char* kLowAttribute = "blockmap_low";
inline constexpr const char* kHighAttribute = "blockmap_high";

}  // namespace blockmap

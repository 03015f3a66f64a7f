// Hashes that are stored in files, and so are the same on every machine and in every release.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/strings/string_view.h"

namespace blockmap {

// XXH3, 64 bits.
uint64_t StableHash(absl::string_view bytes, uint64_t seed = 0);

// Sixteen hexadecimal digits.
std::string HashText(uint64_t hash);

// The StableHash of bytes that come in pieces.
class StreamHash {
 public:
  explicit StreamHash(uint64_t seed);

  void Add(absl::string_view bytes);
  uint64_t value() const;

 private:
  std::unique_ptr<void, void (*)(void*)> state_;
};

// Hashes a sequence, so that ("ab", "c") and ("a", "bc") differ.
class SequenceHash {
 public:
  SequenceHash& Add(absl::string_view bytes);
  SequenceHash& Add(uint64_t number);
  uint64_t value() const { return value_; }

 private:
  uint64_t value_ = 0;
};

}  // namespace blockmap

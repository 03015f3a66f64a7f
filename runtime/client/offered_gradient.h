// A gradient that is sent ahead of its step.
#pragma once

#include "runtime/memory/mapping.h"
#include "runtime/wire/frame.h"

namespace blockmap::client {

// The script may change its gradient at any time, while a link reads an offer later, and again
// after a reconnection. So links are lent a copy, which stays as it is until the next Done.
class OfferedGradient {
 public:
  bool is_standing() const { return is_standing_; }
  wire::Bytes bytes() const { return copy_.bytes().first(size_); }
  // Whether it stands, and pservers therefore have or will get just these bytes.
  bool Equals(wire::Bytes gradient) const;

  // It must not be standing, and `gradient` has the same size each time.
  absl::Status Make(wire::Bytes gradient);
  void Withdraw() { is_standing_ = false; }

 private:
  Mapping copy_;
  size_t size_ = 0;
  bool is_standing_ = false;
};

}  // namespace blockmap::client

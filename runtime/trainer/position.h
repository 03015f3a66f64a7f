// Where the built-in trainer is in its data, as the notes of a checkpoint say it.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"

namespace blockmap {

struct Position {
  int64_t batches = 0;  // That are done, over all epochs.
  int64_t steps = 0;    // That those took. An async trainer takes none for an empty share.
  int64_t trainers = 0;
  std::string order;  // All that decides which samples a batch has, in words.
};

std::string PositionNotes(const Position& position);

// Empty notes mean the start. Refuses a position in another `order`.
absl::StatusOr<Position> ReadPosition(const std::string& notes, const std::string& order);

}  // namespace blockmap

// Words for logs and errors. No decision is made from them.
#pragma once

#include <chrono>
#include <span>
#include <string>

#include "absl/strings/string_view.h"
#include "base/blame.h"
#include "blockmap/block_map.h"

namespace blockmap::wire {

class Wait;

// As much of a text as a message may carry.
std::string Shortened(absl::string_view text);
// A peer's text, made fit for one line of a log.
std::string Printable(absl::string_view text);

// "30 s", "0.25 s".
std::string SecondsText(std::chrono::nanoseconds duration);
// "pserver 1 at 10.0.0.2:6170".
std::string PserverName(const BlockMap& map, int index);
// "trainer 1, trainer 3" or "trainers 1, 4-7".
std::string TrainerNames(std::span<const int> ranks);

// What follows "waiting for". It is empty for nothing.
std::string Describe(const Wait& wait, const BlockMap& map);
// Whether every index is one of the map's.
bool IsValid(const Wait& wait, const BlockMap& map);
// The failure of a wait, blamed on the first of the processes that it names.
absl::Status TimedOut(const Wait& wait, const std::string& message);

}  // namespace blockmap::wire

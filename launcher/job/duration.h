#pragma once

#include <chrono>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace blockmap::launcher {

// Reads "20", which is seconds, "20s", "1.5s", "500ms", "2m" or "1h30m": from 1 ms to a week.
absl::StatusOr<std::chrono::milliseconds> ParseDuration(absl::string_view text);

// What ParseDuration reads back.
std::string DurationText(std::chrono::milliseconds duration);

}  // namespace blockmap::launcher

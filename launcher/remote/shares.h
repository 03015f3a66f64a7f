// Which processes of a job run where.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "launcher/remote/node.h"

namespace blockmap::launcher {

// How many a place takes. Absent: its part of what is left.
struct ShareRequest {
  std::optional<int> pservers;
  std::optional<int> trainers;
  std::optional<int> slots;  // In place of `trainers`: as many as are left, but at most these.

  bool operator==(const ShareRequest&) const = default;
};

// Numbers the processes in the order of the places. Odd pservers go to the first places and odd
// trainers to the last, so that with a place for each process the pservers come first.
absl::StatusOr<std::vector<Share>> ShareOut(std::span<const ShareRequest> requests, int pservers,
                                            int trainers);

// Reads "pserver:0,trainer:0-1".
absl::StatusOr<Share> ParseShare(absl::string_view text, int pservers, int trainers);

}  // namespace blockmap::launcher

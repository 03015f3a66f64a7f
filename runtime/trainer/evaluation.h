// Loss and accuracy on samples that are not trained on.
#pragma once

#include <vector>

#include "runtime/metrics/trainer_log.h"
#include "runtime/trainer/feed.h"
#include "runtime/trainer/replica.h"

namespace blockmap {

// Runs `program`, the replica's evaluation, on all of `feed`. Gives the loss, and the accuracy if
// the program has exactly one classification loss and the feed a label that counts.
absl::StatusOr<std::vector<Metric>> Evaluate(const Program& program, Replica& replica, Feed& feed,
                                             int64_t batch_size);

}  // namespace blockmap

// Spreads the copying of a pserver's holdings over threads.
#pragma once

#include "runtime/update/shard.h"

namespace blockmap::server {

struct HoldingPart {
  size_t holding;
  int64_t start;  // In bytes.
  int64_t bytes;
};

// Each thread takes some tens of megabytes of neighbouring parts at a time.
absl::Status InShares(std::span<const update::Holding> holdings, int threads,
                      absl::FunctionRef<absl::Status(std::span<const HoldingPart>)> work);

}  // namespace blockmap::server

// What trainers keep for themselves, carried over to a model that has changed.
#pragma once

#include "runtime/checkpoint/continuation.h"
#include "runtime/checkpoint/writer.h"

namespace blockmap::checkpoint {

// Each trainer's state gets a tensor of this name. It is JSON with the ModelChanges, their `log`,
// and `origins`: for each persistable that is kept, its name in the checkpoint and its kept
// elements.
inline constexpr const char* kOriginsTensor = "blockmap.origins";

// `job` was read from the checkpoint at `path`, with its states.
absl::Status CarryStatesOver(const std::filesystem::path& path, const Manifest& manifest,
                             const BlockMap& map, const ModelChanges& changes,
                             const Continuation& continuation, JobRecord& job);

}  // namespace blockmap::checkpoint

#pragma once

#include <cstdint>
#include <optional>

#include "runtime/job/checkpoint_options.h"

namespace blockmap::pserver {

// The seed of the checkpoint that a job would resume or continue from. Absent if there is no such
// checkpoint, or if it has no hashed table and so nothing in it depends on a seed.
std::optional<uint64_t> SavedSeed(const CheckpointOptions& options);

}  // namespace blockmap::pserver

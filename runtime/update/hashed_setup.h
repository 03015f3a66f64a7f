// Makes a pserver's hashed blocks from its programs, and fills them from --init.
#pragma once

#include <memory>

#include "runtime/executor/tensor.h"
#include "runtime/store/hashed_block.h"
#include "runtime/tensors/safetensors.h"

namespace blockmap::update {

struct HashedSetup {
  const BlockMap& map;
  const Program& main;
  const Program& startup;
  HashedOptions options;
};

// `passes` were compiled for the tensors of `scope`, which have a row for each shard and only stand
// in for the columns.
absl::StatusOr<std::unique_ptr<HashedBlock>> MakeHashedBlock(const HashedSetup& setup,
                                                             const OwnedBlock& owned, Scope& scope,
                                                             std::span<BlockPass> passes);

// Takes those of the file's keys that are the block's, if it has any of the table.
absl::Status AssignInitialKeys(const TensorFile& file, HashedBlock& block);

}  // namespace blockmap::update

// Makes a pserver's hashed blocks from its programs, and fills them from --init.
#pragma once

#include <memory>

#include "runtime/store/hashed_block.h"
#include "runtime/tensors/safetensors.h"

namespace blockmap::update {

struct HashedSetup {
  const BlockMap& map;
  const Program& main;
  const Program& startup;
  kernels::ThreadPool& pool;
  HashedOptions options;
};

// Makes an empty block, with a column for the table and one for each tensor of its optimizer.
absl::StatusOr<std::unique_ptr<HashedBlock>> MakeHashedBlock(const HashedSetup& setup,
                                                             const OwnedBlock& owned);

// If the file has keys of the block's table, assigns those that belong to the block's shards.
absl::Status AssignInitialKeys(const TensorFile& file, HashedBlock& block);

}  // namespace blockmap::update

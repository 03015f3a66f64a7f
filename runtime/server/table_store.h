// A pserver's hashed blocks, to and from a checkpoint.
#pragma once

#include <vector>

#include "runtime/checkpoint/continuation.h"
#include "runtime/checkpoint/piece_file.h"
#include "runtime/checkpoint/row_reader.h"
#include "runtime/update/shard.h"

namespace blockmap::server {

// It reads the block, so that must not change while it is used.
checkpoint::TablePart WholePartOf(const update::HashedBlock& block, uint64_t seed);
// It has a copy of the keys that have changed.
checkpoint::TablePart ChangedPartOf(update::HashedBlock& block, uint64_t seed);

// Copies the parts' shards one after another to `memory`, from where they are then read.
void SnapshotTables(std::span<checkpoint::TablePart> parts, std::byte* memory);

absl::Status CheckSameSeed(const checkpoint::Manifest& manifest, uint64_t seed);

// With `notes_changes`, the block's next save may be a change of this checkpoint.
absl::Status LoadTable(const checkpoint::Source& source,
                       const checkpoint::Continuation& continuation, bool notes_changes,
                       update::HashedBlock& block,
                       absl::FunctionRef<absl::Status()> check_cancelled);

}  // namespace blockmap::server

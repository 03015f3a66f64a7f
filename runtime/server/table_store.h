// A pserver's hashed blocks, to and from a checkpoint.
#pragma once

#include <filesystem>
#include <vector>

#include "runtime/checkpoint/writer.h"
#include "runtime/update/shard.h"

namespace blockmap::server {

// They read the shard, so it must not change while they are used.
std::vector<checkpoint::TablePart> TablePartsOf(const update::Shard& shard);

// Copies the parts' shards one after another to `memory`, from where they are then read.
void SnapshotTables(std::span<checkpoint::TablePart> parts, std::byte* memory);

absl::Status CheckSameSeed(const checkpoint::Manifest& manifest, uint64_t seed);

absl::Status LoadTables(const std::filesystem::path& path, const checkpoint::Manifest& manifest,
                        const update::Shard& shard,
                        absl::FunctionRef<absl::Status()> check_cancelled);

}  // namespace blockmap::server

// The file of `--init`, whose tensors replace what the startup program gives.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "blockmap/block_map.h"
#include "runtime/tensors/safetensors.h"

namespace blockmap {

// Opens the file, and checks that its tensors have the names, types and sizes of the map's
// persistables.
absl::StatusOr<TensorFile> OpenInitialValues(const std::filesystem::path& path,
                                             const BlockMap& map);

// "--seed 0 and no --init". A file is told by its names and some of each tensor's values, since a
// process reads only its own part of one that may be larger than memory.
std::string DescribeStart(uint64_t seed, const std::optional<TensorFile>& initial_values);

}  // namespace blockmap

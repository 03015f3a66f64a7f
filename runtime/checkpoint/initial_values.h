// The file of `--init`, whose tensors replace what the startup program gives.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "blockmap/block_map.h"
#include "runtime/tensors/safetensors.h"

namespace blockmap {

// Opens a safetensors file or Paddle's folder, and checks that its tensors have the names, types
// and sizes of the map's persistables.
absl::StatusOr<TensorFile> OpenInitialValues(const std::filesystem::path& path,
                                             const BlockMap& map);

// Of its names and some of each tensor's values, since a process reads only its own part of a file
// that may be larger than memory. Checkpoints store it, so it must not change between releases.
std::string SampledHash(const TensorFile& file);

// "--seed 0 and no --init".
std::string DescribeStart(uint64_t seed, const std::optional<TensorFile>& initial_values);

}  // namespace blockmap

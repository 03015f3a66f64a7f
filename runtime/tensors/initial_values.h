// The file of `--init`, whose tensors replace what the startup program gives.
#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "blockmap/block_map.h"
#include "runtime/tensors/safetensors.h"

namespace blockmap {

// Opens the file, and checks that its tensors have the names, types and sizes of the map's
// persistables.
absl::StatusOr<TensorFile> OpenInitialValues(const std::filesystem::path& path,
                                             const BlockMap& map);

}  // namespace blockmap

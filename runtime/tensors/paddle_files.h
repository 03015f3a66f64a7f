// The folder of Paddle's save_persistables: a file for each variable. docs/checkpoints.md has the
// layout.
#pragma once

#include "runtime/tensors/safetensors.h"

namespace blockmap {

// The result points into `file`.
absl::StatusOr<StoredTensor> ParsePaddleTensor(std::span<const std::byte> file);

// The folder appears whole or not at all. It must not be there yet, or be empty.
absl::Status WritePaddleFolder(const std::filesystem::path& folder,
                               const std::vector<TensorHeading>& headings, TensorSource source);

}  // namespace blockmap

// The trainers' states as they were when the step after a checkpoint began.
//
// A script that asks for a save may go on to count its epoch, to validate or to draw numbers. Its
// weights stay those of the checkpoint meanwhile, so the later state is the better one to resume
// from. It is one optional file beside the manifest, with a checksum of its own.
#pragma once

#include <filesystem>
#include <span>
#include <vector>

#include "runtime/tensors/file_system.h"
#include "runtime/tensors/safetensors.h"

namespace blockmap::checkpoint {

// `states` are by rank.
absl::Status WriteAmendment(FileSystem& disk, const std::filesystem::path& checkpoint,
                            std::span<const TensorFile> states);

// Empty if there is none, or if a kill has left it torn. The checkpoint is whole without it.
std::vector<TensorFile> ReadAmendment(const std::filesystem::path& checkpoint, size_t trainers);

}  // namespace blockmap::checkpoint

// epochs/ in a job's folder, which has the block map of each epoch as N.json.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "absl/status/status.h"
#include "blockmap/block_map.h"

namespace blockmap::launcher {

inline constexpr const char* kEpochsFolder = "epochs";

// The maps of the job's last start, oldest first.
std::vector<std::filesystem::path> EpochFiles(const std::filesystem::path& folder);

// Epoch 1 begins another start, so the maps before it move to epochs/earlier/<n>.
absl::Status WriteEpoch(const std::filesystem::path& folder, int64_t number, const BlockMap& map);

}  // namespace blockmap::launcher

// What `inspect` and `verify` say of a checkpoint, or of each in a folder of them.
#pragma once

#include <filesystem>
#include <ostream>

#include "absl/status/status.h"

namespace blockmap::checkpoint {

// Shows the newest, and names the others.
absl::Status Inspect(const std::filesystem::path& path, std::ostream& out);

// Reads every byte. Damage is kDataLoss.
absl::Status Verify(const std::filesystem::path& path, std::ostream& out);

}  // namespace blockmap::checkpoint

#pragma once

#include <filesystem>

namespace blockmap::launcher {

// Removes the folder that a job without --checkpoints was given, if it has saved nothing there.
void RemoveUnusedDefaultCheckpoints(const std::filesystem::path& folder);

}  // namespace blockmap::launcher

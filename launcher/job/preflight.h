// Finds what a job's processes would refuse, while the files of the job before it are untouched.
// None of these checks leaves a change behind.
#pragma once

#include <filesystem>
#include <string>

#include "absl/status/status.h"
#include "blockmap/block_map.h"
#include "runtime/pserver/pserver.h"

namespace blockmap::launcher {

// An empty path passes.
absl::Status CheckTracePath(const std::filesystem::path& path);

// The checkpoints' folder and the profile, on pserver 0's machine.
absl::Status CheckPserverOutputs(const PserverOptions& options);

// What the job starts from, likewise. `map` is null if the plan is not known yet.
absl::Status CheckPserverInputs(const PserverOptions& options, const BlockMap* map);

// Whether execvp would find it with `search_path` as its PATH.
absl::Status CheckProgramExists(const std::string& program, const std::string& search_path);

}  // namespace blockmap::launcher

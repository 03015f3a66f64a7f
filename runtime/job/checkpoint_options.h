#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "plan/model_changes.h"

namespace blockmap {

// Pserver 0's `every`, `keep` and `resume` count for the whole job.
struct CheckpointOptions {
  std::filesystem::path folder;  // That all pservers share. Empty: the job saves nothing.
  std::optional<int64_t> every;  // Steps.
  int64_t keep = 3;
  bool resume = false;
  std::filesystem::path continue_from;
  ModelChanges model_changes;
  std::optional<int64_t> memory_bytes;  // What this pserver may use, a snapshot included.
  // The folder is used only if the plan has a table that only the pservers hold.
  bool only_for_tables = false;
  // No user has asked for the folder, so a job that takes no step does not save at its end.
  bool only_if_trained = false;
};

}  // namespace blockmap

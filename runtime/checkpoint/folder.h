// A folder of checkpoints: their names, which is the newest, and which are kept.
#pragma once

#include <compare>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "runtime/tensors/file_system.h"

namespace blockmap::checkpoint {

// Where a run's folder has them.
inline constexpr const char* kFolderOfARun = "checkpoints";

// "step-40", and "step-40.2" if that step is saved again with other state on its trainers.
struct Label {
  int64_t step = 0;
  int64_t revision = 1;

  std::string Text() const;
  bool operator==(const Label&) const = default;
  bool operator<(const Label& other) const {
    return step != other.step ? step < other.step : revision < other.revision;
  }
};

// Newest first. A folder that is not there has none.
absl::StatusOr<std::vector<Label>> List(const std::filesystem::path& folder);

// Whether it is a checkpoint, whole or not, its manifest, or a folder of checkpoints.
bool LooksLikeCheckpoints(const std::filesystem::path& path);

// The checkpoint that a user means by one of the above, or by a run's folder: the newest.
absl::StatusOr<std::filesystem::path> Locate(const std::filesystem::path& path);

// Where a save is written until it is whole.
std::filesystem::path StagingPath(const std::filesystem::path& folder, int64_t token);

// Removes what saves and removals that were broken off have left.
absl::Status RemoveLeftovers(FileSystem& disk, const std::filesystem::path& folder);

// Renames a checkpoint so that it is no longer listed, and never removed. Returns where it is now.
absl::StatusOr<std::filesystem::path> SetAside(FileSystem& disk,
                                               const std::filesystem::path& folder, Label label);

// Removes all but the newest `keep`.
absl::Status Prune(FileSystem& disk, const std::filesystem::path& folder, int64_t keep);

}  // namespace blockmap::checkpoint

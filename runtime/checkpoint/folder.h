// A folder of checkpoints: their names, and which is the newest.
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

// What a folder holds. Labels come newest first.
struct Survey {
  std::vector<Label> checkpoints;
  std::vector<Label> unfinished;
  std::vector<Label> set_aside;
  std::vector<Label> files;  // Named like checkpoints, and no folders.
  std::vector<std::string> scratch;
};

// A folder that is not there holds nothing.
absl::StatusOr<Survey> SurveyFolder(const std::filesystem::path& folder);

// Its checkpoints, newest first.
absl::StatusOr<std::vector<Label>> List(const std::filesystem::path& folder);

// Whether it is a checkpoint, whole or not, its manifest, or a folder of checkpoints.
bool LooksLikeCheckpoints(const std::filesystem::path& path);

// The checkpoint that a user means by one of the above, or by a run's folder: the newest.
absl::StatusOr<std::filesystem::path> Locate(const std::filesystem::path& path);

// All that such a path means, newest first. It may be none.
absl::StatusOr<std::vector<std::filesystem::path>> LocateAll(const std::filesystem::path& path);

// Refuses, as the folder of --checkpoints, one checkpoint or a run's folder.
absl::Status CheckIsFolderForCheckpoints(const std::filesystem::path& path);

}  // namespace blockmap::checkpoint

// The names in a plan folder, and which files there are ours. Shared by its writer and its reader.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "plan/program/program.h"

namespace blockmap {

inline constexpr const char* kMapFile = "block_map.json";
inline constexpr const char* kTableFile = "block_map.txt";
inline constexpr const char* kSourceFile = "plan_source.bin";
inline constexpr absl::string_view kTableStart = "Block map ";  // The fingerprint follows.

// A writer fills the staging folder and commits it by renaming it. Its files then move up into the
// plan folder, the map last. Until they have, they take precedence over the files there.
inline constexpr const char* kStagingFolder = ".blockmap-staging";
inline constexpr const char* kCommittedFolder = ".blockmap-committed";
inline constexpr const char* kLockFile = ".blockmap-lock";

std::string ProgramFileName(absl::string_view stem, bool is_pir = false);
inline std::string ProgramFileName(absl::string_view stem, const Program& program) {
  return ProgramFileName(stem, program.pir != nullptr);
}

// The entries of `folder` that have the name of a file of some plan, sorted.
absl::StatusOr<std::vector<std::string>> ListPlanNames(const std::filesystem::path& folder);

// Whether an entry with such a name is a regular file that starts as we start it, or is empty, as
// a power cut may leave it. A link is never ours, whatever it leads to.
bool IsOurs(const std::filesystem::path& path);

}  // namespace blockmap

// The small files that tell a checkpoint from a save or a removal that was broken off.
//
// Whoever writes into a step's folder, or removes it, first puts a marker there. A folder with a
// marker is a checkpoint only if its manifest is whole. Markers go once the manifest is synced, so
// from then on a missing or torn manifest is damage. Nothing is renamed, appended to or written
// twice, which object stores cannot do.
#pragma once

#include <filesystem>
#include <string>

#include "runtime/tensors/file_system.h"

namespace blockmap::checkpoint {

enum class State {
  kCommitted,   // It may have been damaged since.
  kUnfinished,  // Being written or removed, or left by a crash.
  kSetAside,
};

inline constexpr const char* kSetAsideMarker = "DAMAGED";

// A pserver of one job. No two jobs have the same token.
struct WriterId {
  int64_t job_token = 0;
  int pserver = 0;

  // A file whose name starts with this counts as a marker too.
  std::string MarkerName() const;
};

// It looks up no file that a listing does not show, since a network file system remembers for a
// while that a name was absent.
State StateOf(const std::filesystem::path& checkpoint);

// Makes the folder if need be. Refuses one that holds files and no marker.
absl::Status MarkUnfinished(FileSystem& disk, const std::filesystem::path& checkpoint,
                            const WriterId& writer);

// Once its manifest is synced.
absl::Status MarkFinished(FileSystem& disk, const std::filesystem::path& checkpoint);

// It is then no longer listed, and never removed.
absl::Status SetAside(FileSystem& disk, const std::filesystem::path& checkpoint);

// A crash leaves it whole or unfinished.
absl::Status RemoveCheckpoint(FileSystem& disk, const std::filesystem::path& checkpoint);

// The same, unless the folder holds files and no marker, and so is not that of a failed save.
absl::Status RemoveIfMarked(FileSystem& disk, const std::filesystem::path& checkpoint);

}  // namespace blockmap::checkpoint

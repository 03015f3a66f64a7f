#include "runtime/checkpoint/markers.h"

#include <algorithm>
#include <vector>

#include "base/files.h"
#include "base/hash.h"
#include "base/status.h"
#include "base/text.h"
#include "runtime/checkpoint/manifest.h"

namespace blockmap::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr const char* kUnfinished = ".unfinished";
// Cancels the markers where files cannot be removed.
constexpr const char* kFinished = ".finished";
// Mountpoint for S3 uploads an empty file only some time after it is closed.
constexpr const char* kUnfinishedText = "This is a checkpoint only if manifest.json is whole.\n";

bool IsMarker(const std::string& name) { return name.starts_with(kUnfinished); }

struct Listing {
  std::vector<std::string> names;

  bool Has(const char* name) const { return std::ranges::find(names, name) != names.end(); }
  bool is_marked() const { return std::ranges::any_of(names, IsMarker) && !Has(kFinished); }
  // NFS keeps a removed file that is still open under a name that starts with a dot.
  bool is_empty() const {
    return std::ranges::all_of(names, [](const std::string& name) { return name[0] == '.'; });
  }
};

absl::StatusOr<Listing> ListingOf(const fs::path& checkpoint) {
  ASSIGN_OR_RETURN(std::vector<std::string> names, NamesIn(checkpoint));
  return Listing{std::move(names)};
}

absl::Status WriteMarker(FileSystem& disk, const fs::path& path, absl::string_view text) {
  RETURN_IF_ERROR(WriteText(disk, path, text, /*sync=*/false));
  return disk.SyncFolder(path.parent_path());
}

// Each stage is synced, since a disk may otherwise keep a later removal and lose an earlier one.
absl::Status RemoveListed(FileSystem& disk, const fs::path& checkpoint, const Listing& listing) {
  if (listing.is_empty()) return disk.Remove(checkpoint);
  if (std::ranges::none_of(listing.names, IsMarker)) {
    RETURN_IF_ERROR(WriteMarker(disk, checkpoint / kUnfinished, kUnfinishedText));
  }
  for (const char* name : {kFinished, kManifestFile}) {
    if (!listing.Has(name)) continue;
    RETURN_IF_ERROR(disk.Remove(checkpoint / name));
    RETURN_IF_ERROR(disk.SyncFolder(checkpoint));
  }
  for (const std::string& name : listing.names) {
    if (name[0] != '.' && name != kManifestFile) RETURN_IF_ERROR(disk.Remove(checkpoint / name));
  }
  RETURN_IF_ERROR(disk.SyncFolder(checkpoint));
  return disk.Remove(checkpoint);
}

}  // namespace

std::string WriterId::MarkerName() const {
  return absl::StrCat(kUnfinished, "-", HashText(job_token), "-", pserver);
}

// What cannot be read counts as committed, so that whoever wants it reports why.
State StateOf(const fs::path& checkpoint) {
  const absl::StatusOr<Listing> listing = ListingOf(checkpoint);
  if (!listing.ok()) return State::kCommitted;
  if (listing->Has(kSetAsideMarker)) return State::kSetAside;
  if (listing->is_empty()) return State::kUnfinished;
  if (!listing->is_marked()) return State::kCommitted;
  if (!listing->Has(kManifestFile)) return State::kUnfinished;
  const absl::StatusOr<std::string> text = ReadFile(checkpoint / kManifestFile);
  const bool is_torn = text.ok() && absl::IsDataLoss(ParseManifest(*text).status());
  return is_torn ? State::kUnfinished : State::kCommitted;
}

absl::Status MarkUnfinished(FileSystem& disk, const fs::path& checkpoint, const WriterId& writer) {
  RETURN_IF_ERROR(disk.CreateFolder(checkpoint));
  ASSIGN_OR_RETURN(const Listing listing, ListingOf(checkpoint));
  if (!listing.is_marked() && !listing.is_empty()) {
    return absl::AlreadyExistsError(absl::StrCat("something other than this job has made ",
                                                 Quote(checkpoint.string()),
                                                 "; give each job a folder of its own"));
  }
  return WriteMarker(disk, checkpoint / writer.MarkerName(), kUnfinishedText);
}

absl::Status MarkFinished(FileSystem& disk, const fs::path& checkpoint) {
  ASSIGN_OR_RETURN(const Listing listing, ListingOf(checkpoint));
  if (!listing.is_marked()) return absl::OkStatus();
  for (const std::string& name : listing.names) {
    if (IsMarker(name) && !disk.Remove(checkpoint / name).ok()) {
      return WriteMarker(disk, checkpoint / kFinished, "This checkpoint was saved whole.\n");
    }
  }
  return disk.SyncFolder(checkpoint);
}

absl::Status SetAside(FileSystem& disk, const fs::path& checkpoint) {
  if (StateOf(checkpoint) != State::kCommitted) return absl::OkStatus();
  return WriteMarker(disk, checkpoint / kSetAsideMarker,
                     "A job found this checkpoint damaged. Jobs neither use it nor remove it.\n");
}

absl::Status RemoveCheckpoint(FileSystem& disk, const fs::path& checkpoint) {
  // What a link leads to is not the job's to remove.
  if (std::error_code absent; fs::is_symlink(checkpoint, absent)) return disk.Remove(checkpoint);
  ASSIGN_OR_RETURN(const Listing listing, ListingOf(checkpoint));
  return RemoveListed(disk, checkpoint, listing);
}

absl::Status RemoveIfMarked(FileSystem& disk, const fs::path& checkpoint) {
  ASSIGN_OR_RETURN(const Listing listing, ListingOf(checkpoint));
  return listing.is_marked() || listing.is_empty() ? RemoveCheckpoint(disk, checkpoint)
                                                   : absl::OkStatus();
}

}  // namespace blockmap::checkpoint

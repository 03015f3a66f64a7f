#include "runtime/checkpoint/folder.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "runtime/checkpoint/manifest.h"
#include "transpiler/base/files.h"
#include "transpiler/base/hash.h"
#include "transpiler/base/status.h"
#include "transpiler/base/text.h"

namespace blockmap::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr const char* kSaving = ".saving-";
constexpr const char* kRemoving = ".removing-";

bool Exists(const fs::path& path) {
  std::error_code absent;
  return fs::exists(path, absent);
}

std::optional<Label> ParseLabel(const std::string& name) {
  const std::pair<absl::string_view, absl::string_view> parts =
      absl::StrSplit(absl::StripPrefix(name, "step-"), '.');
  Label label;
  const bool has_numbers =
      absl::SimpleAtoi(parts.first, &label.step) &&
      (parts.second.empty() || absl::SimpleAtoi(parts.second, &label.revision));
  return has_numbers && label.Text() == name ? std::optional(label) : std::nullopt;
}

absl::StatusOr<std::vector<std::string>> Names(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    names.push_back(entry.path().filename());
  }
  if (error && error != std::errc::no_such_file_or_directory) {
    return FileError("read", folder, error.value());
  }
  return names;
}

bool IsOneCheckpoint(const fs::path& path) {
  return Exists(path / kManifestFile) || Exists(path / "pserver_0.safetensors");
}

}  // namespace

std::string Label::Text() const {
  return absl::StrCat("step-", step, revision == 1 ? "" : absl::StrCat(".", revision));
}

absl::StatusOr<std::vector<Label>> List(const fs::path& folder) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, Names(folder));
  std::vector<Label> labels;
  for (const std::string& name : names) {
    const std::optional<Label> label = ParseLabel(name);
    if (std::error_code gone; label && fs::is_directory(folder / name, gone))
      labels.push_back(*label);
  }
  std::sort(labels.rbegin(), labels.rend());
  return labels;
}

bool LooksLikeCheckpoints(const fs::path& path) {
  if (Exists(path / "block_map.json")) return false;
  return path.filename() == kManifestFile || IsOneCheckpoint(path) || ParseLabel(path.filename()) ||
         !List(path).value_or(std::vector<Label>()).empty();
}

absl::StatusOr<fs::path> Locate(const fs::path& path) {
  if (!Exists(path)) return FileError("read", path, ENOENT);
  if (path.filename() == kManifestFile) return path.has_parent_path() ? path.parent_path() : ".";
  if (IsOneCheckpoint(path)) return path;
  for (const fs::path& folder : {path, path / kFolderOfARun}) {
    const absl::StatusOr<std::vector<Label>> labels = List(folder);
    if (labels.ok() && !labels->empty()) return folder / labels->front().Text();
  }
  return BadInput(Quote(path.string()), " is no checkpoint and holds none; give a folder such as ",
                  "run/checkpoints/step-100, or that of a run");
}

fs::path StagingPath(const fs::path& folder, int64_t token) {
  return folder / (kSaving + HashText(token));
}

absl::Status RemoveLeftovers(FileSystem& disk, const fs::path& folder) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, Names(folder));
  for (const std::string& name : names) {
    if (absl::StartsWith(name, kSaving) || absl::StartsWith(name, kRemoving)) {
      RETURN_IF_ERROR(disk.Remove(folder / name));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<fs::path> SetAside(FileSystem& disk, const fs::path& folder, Label label) {
  fs::path aside = folder / ("damaged-" + label.Text());
  while (Exists(aside)) aside += "-again";
  RETURN_IF_ERROR(disk.Rename(folder / label.Text(), aside));
  return aside;
}

absl::Status Prune(FileSystem& disk, const fs::path& folder, int64_t keep) {
  ASSIGN_OR_RETURN(const std::vector<Label> labels, List(folder));
  for (int64_t index = keep; index < std::ssize(labels); ++index) {
    // First its name goes, so that no half of a checkpoint is ever listed.
    const std::string name = labels[index].Text();
    RETURN_IF_ERROR(disk.Rename(folder / name, folder / (kRemoving + name)));
    RETURN_IF_ERROR(disk.SyncFolder(folder));
  }
  return RemoveLeftovers(disk, folder);
}

}  // namespace blockmap::checkpoint

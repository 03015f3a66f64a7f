#include "runtime/checkpoint/folder.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/exists.h"
#include "base/files.h"
#include "base/status.h"
#include "base/text.h"
#include "runtime/checkpoint/manifest.h"
#include "runtime/checkpoint/probe.h"

namespace blockmap::checkpoint {
namespace {

namespace fs = std::filesystem;

std::optional<Label> ParseLabel(const std::string& name) {
  const std::pair<absl::string_view, absl::string_view> parts =
      absl::StrSplit(absl::StripPrefix(name, "step-"), '.');
  Label label;
  const bool has_numbers =
      absl::SimpleAtoi(parts.first, &label.step) &&
      (parts.second.empty() || absl::SimpleAtoi(parts.second, &label.revision));
  return has_numbers && label.Text() == name ? std::optional(label) : std::nullopt;
}

// Without links, dots or a slash at its end, so that its last part is its name.
fs::path Resolved(const fs::path& path) {
  std::error_code error;
  const fs::path whole = fs::weakly_canonical(fs::absolute(path, error), error);
  return whole.has_filename() ? whole : whole.parent_path();
}

bool IsNamedLikeACheckpoint(const fs::path& path) {
  return ParseLabel(Resolved(path).filename()).has_value();
}

bool IsOneCheckpoint(const fs::path& path) {
  return Exists(path / kManifestFile) || Exists(path / "pserver_0.safetensors");
}

bool HoldsCheckpoints(const fs::path& path) {
  return !List(path).value_or(std::vector<Label>()).empty();
}

}  // namespace

std::string Label::Text() const {
  return absl::StrCat("step-", step, revision == 1 ? "" : absl::StrCat(".", revision));
}

absl::StatusOr<Survey> SurveyFolder(const fs::path& folder) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, NamesIn(folder));
  Survey survey;
  std::vector<Label> labels;
  for (const std::string& name : names) {
    if (IsScratchName(name)) survey.scratch.push_back(name);
    if (const std::optional<Label> label = ParseLabel(name)) labels.push_back(*label);
  }
  std::sort(labels.rbegin(), labels.rend());
  for (const Label& label : labels) {
    const fs::path path = folder / label.Text();
    if (std::error_code gone; !fs::is_directory(path, gone)) {
      survey.files.push_back(label);
    } else if (const State state = StateOf(path); state == State::kCommitted) {
      survey.checkpoints.push_back(label);
    } else {
      (state == State::kUnfinished ? survey.unfinished : survey.set_aside).push_back(label);
    }
  }
  return survey;
}

absl::StatusOr<std::vector<Label>> List(const fs::path& folder) {
  ASSIGN_OR_RETURN(Survey survey, SurveyFolder(folder));
  return std::move(survey.checkpoints);
}

bool LooksLikeCheckpoints(const fs::path& path) {
  if (Exists(path / "block_map.json")) return false;
  return path.filename() == kManifestFile || IsNamedLikeACheckpoint(path) ||
         HoldsCheckpoints(path) || IsOneCheckpoint(path);
}

absl::StatusOr<fs::path> Locate(const fs::path& path) {
  if (!Exists(path)) return FileError("read", path, ENOENT);
  if (path.filename() == kManifestFile) return path.has_parent_path() ? path.parent_path() : ".";
  if (IsNamedLikeACheckpoint(path) && StateOf(path) == State::kUnfinished) {
    return BadInput(Quote(path.string()), " is no checkpoint, since its save has not finished; ",
                    "give its parent for the newest that has");
  }
  if (IsOneCheckpoint(path)) return path;
  for (const fs::path& folder : {path, path / kFolderOfARun}) {
    const absl::StatusOr<std::vector<Label>> labels = List(folder);
    if (labels.ok() && !labels->empty()) return folder / labels->front().Text();
  }
  return BadInput(Quote(path.string()), " is no checkpoint and holds none; give a folder such as ",
                  "run/checkpoints/step-100, or that of a run");
}

absl::StatusOr<std::vector<fs::path>> LocateAll(const fs::path& path) {
  if (!Exists(path)) return FileError("read", path, ENOENT);
  if (path.filename() == kManifestFile || IsOneCheckpoint(path)) {
    ASSIGN_OR_RETURN(const fs::path one, Locate(path));
    return std::vector{one};
  }
  std::vector<fs::path> all;
  for (const fs::path& folder : {path, path / kFolderOfARun}) {
    ASSIGN_OR_RETURN(const std::vector<Label> labels, List(folder));
    for (const Label& label : labels) all.push_back(folder / label.Text());
    if (!all.empty()) break;
  }
  return all;
}

absl::Status CheckIsFolderForCheckpoints(const fs::path& path) {
  const std::string name = Quote(path.string());
  if (const fs::path inner = path / kFolderOfARun; HoldsCheckpoints(inner)) {
    return BadInput(name, " is a run's folder; give --checkpoints ", Quote(inner.string()));
  }
  // By its name too, since a step that is mistyped or was removed must not start a job afresh.
  const fs::path folder = Resolved(path.filename() == kManifestFile ? path / ".." : path);
  if (!IsOneCheckpoint(folder) && (!IsNamedLikeACheckpoint(folder) || HoldsCheckpoints(folder))) {
    return absl::OkStatus();
  }
  return BadInput(name, " names one checkpoint, not a folder of them; give --checkpoints ",
                  Quote(folder.parent_path().string()), " with --resume to go on from its newest, ",
                  "or another folder with --continue-from ", name, " to start from this one");
}

}  // namespace blockmap::checkpoint

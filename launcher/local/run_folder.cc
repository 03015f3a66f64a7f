#include "launcher/local/run_folder.h"

#include <algorithm>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "base/text.h"
#include "launcher/job/epoch_folder.h"
#include "plan/folder.h"
#include "runtime/checkpoint/folder.h"

namespace blockmap::launcher {
namespace {

namespace fs = std::filesystem;

constexpr const char* kWeights = "weights.safetensors";
constexpr const char* kLogs = "log";
constexpr const char* kMetrics = "metrics";
constexpr const char* kEarlier = "earlier";

absl::Status MakeFolder(const fs::path& path) { return FileSystem::Real().CreateFolder(path); }

bool Exists(const fs::path& path) {
  std::error_code absent;
  return fs::exists(fs::symlink_status(path, absent));
}

bool IsNumbered(absl::string_view name, absl::string_view prefix, absl::string_view suffix) {
  return absl::ConsumePrefix(&name, prefix) && absl::ConsumeSuffix(&name, suffix) &&
         !name.empty() && std::ranges::all_of(name, absl::ascii_isdigit);
}

// Relative to `run`. Other files in the same folders are the user's, and stay.
absl::StatusOr<std::vector<fs::path>> ListResults(const fs::path& run) {
  std::vector<fs::path> results;
  if (Exists(run / kWeights)) results.emplace_back(kWeights);
  for (const fs::path& map : EpochFiles(run)) results.push_back(kEpochsFolder / map.filename());
  if (const fs::path starts = fs::path(kEpochsFolder) / kEarlier; Exists(run / starts)) {
    results.push_back(starts);
  }
  for (const fs::path folder : {kLogs, kMetrics}) {
    std::error_code error;
    for (const fs::directory_entry& entry : fs::directory_iterator(run / folder, error)) {
      const std::string name = entry.path().filename();
      if (IsNumbered(name, "serverlog.", "") || IsNumbered(name, "workerlog.", "") ||
          IsNumbered(name, "pserver_", ".jsonl") || IsNumbered(name, "trainer_", ".jsonl")) {
        results.push_back(folder / name);
      }
    }
    if (error) return FileError("read", run / folder, error.value());
  }
  return results;
}

}  // namespace

std::string LogName(Role role, int index) {
  return absl::StrCat(role == Role::kPserver ? "serverlog." : "workerlog.", index);
}

absl::StatusOr<RunFolder> RunFolder::Claim(const fs::path& path) {
  const absl::Status taken = BadInput("another job is running in ", Quote(path.string()),
                                      "; wait for it, or give another --out");
  ASSIGN_OR_RETURN(FolderLock lock, FolderLock::Take(path / kJobLockFile, taken));
  return RunFolder(path, std::move(lock));
}

absl::Status RunFolder::CreateSubfolders(NewFolders& folders) const {
  for (const char* name : {kLogs, kMetrics, kEarlier}) {
    RETURN_IF_ERROR(CheckCanWriteFolder(path_ / name));
    RETURN_IF_ERROR(folders.Create(path_ / name));
  }
  return absl::OkStatus();
}

absl::Status RunFolder::InstallPlan(Plan& plan) {
  plan_lock_.reset();
  ASSIGN_OR_RETURN(PlanLock lock, WritePlanForJob(plan, path_));
  plan_lock_.emplace(std::move(lock));
  return absl::OkStatus();
}

absl::StatusOr<fs::path> RunFolder::SetEarlierRunAside(bool with_checkpoints) const {
  RETURN_IF_ERROR(MakeFolder(path_ / kLogs));
  RETURN_IF_ERROR(MakeFolder(path_ / kMetrics));
  ASSIGN_OR_RETURN(const std::vector<fs::path> results, ListResults(path_));
  std::vector<checkpoint::Label> labels;
  if (with_checkpoints) {
    ASSIGN_OR_RETURN(labels, checkpoint::List(checkpoints()));
  }
  if (results.empty() && labels.empty()) return fs::path();
  fs::path aside;
  for (int n = 1; aside.empty() || Exists(aside) || Exists(CheckpointsOf(aside)); ++n)
    aside = path_ / kEarlier / absl::StrCat(n);
  // They stay within their folder, which may be a link to another disk.
  for (const checkpoint::Label& label : labels) {
    RETURN_IF_ERROR(MakeFolder(CheckpointsOf(aside)));
    RETURN_IF_ERROR(FileSystem::Real().Rename(checkpoints() / label.Text(),
                                              CheckpointsOf(aside) / label.Text()));
  }
  for (const fs::path& result : results) {
    RETURN_IF_ERROR(MakeFolder((aside / result).parent_path()));
    std::error_code error;
    fs::rename(path_ / result, aside / result, error);
    if (error) return FileError("move", path_ / result, error.value());
  }
  return aside;
}

void RunFolder::RemovePartialWeights() const {
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(path_, ignored)) {
    if (IsNumbered(entry.path().filename().string(), absl::StrCat(kWeights, kPartialInfix), "")) {
      fs::remove(entry.path(), ignored);
    }
  }
}

fs::path RunFolder::checkpoints() const { return path_ / checkpoint::kFolderOfARun; }

fs::path RunFolder::CheckpointsOf(const fs::path& earlier) const {
  return checkpoints() / kEarlier / earlier.filename();
}

fs::path RunFolder::weights() const { return path_ / kWeights; }

fs::path RunFolder::log(Role role, int index) const { return path_ / kLogs / LogName(role, index); }

fs::path RunFolder::metrics(Role role, int index) const {
  return path_ / kMetrics /
         absl::StrCat(role == Role::kPserver ? "pserver_" : "trainer_", index, ".jsonl");
}

}  // namespace blockmap::launcher

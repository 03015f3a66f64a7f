#include "runtime/checkpoint/claimed_folder.h"

#include <algorithm>

#include "base/status.h"
#include "base/text.h"
#include "runtime/checkpoint/chain.h"
#include "runtime/checkpoint/job_lock.h"
#include "runtime/checkpoint/probe.h"

namespace blockmap::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr const char* kLockFile = ".lock";

std::set<std::string> BasesOfChainsIn(const fs::path& checkpoint) {
  std::set<std::string> files;
  for (const std::string& name : NamesIn(checkpoint).value_or(std::vector<std::string>())) {
    if (IsChainFile(name) && !IsFileOfChanges(name)) files.insert(name);
  }
  return files;
}

}  // namespace

absl::StatusOr<std::unique_ptr<ClaimedFolder>> ClaimedFolder::Claim(FileSystem& disk,
                                                                    const fs::path& path,
                                                                    bool resume,
                                                                    int64_t job_token) {
  std::unique_ptr<ClaimedFolder> folder(new ClaimedFolder(disk, path, job_token));
  folder->made_folders_ = MissingFolders(path);
  disk.CreateFolder(path).IgnoreError();  // If that fails, so does the probe.
  RETURN_IF_ERROR(folder->Look(resume));
  folder->has_probe_ = true;
  const absl::StatusOr<ProbeResult> probe = StartProbe(disk, path, job_token);
  folder->can_save_ = probe.status();
  if (!probe.ok()) {
    if (folder->found_.checkpoints.empty()) return probe.status();
    return folder;
  }
  folder->can_remove_ = probe->can_remove;
  for (const fs::path& made : folder->made_folders_) {
    RETURN_IF_ERROR(disk.SyncFolder(made.parent_path()));
  }
  RETURN_IF_ERROR(folder->Lock());
  RETURN_IF_ERROR(folder->Look(resume));  // The job that had the lock may have saved meanwhile.
  return folder;
}

absl::Status ClaimedFolder::Look(bool resume) {
  absl::StatusOr<Survey> survey = SurveyFolder(path_);
  if (!survey.ok()) return CannotSaveIn(path_, survey.status());
  found_ = *std::move(survey);
  if (!found_.checkpoints.empty() && !resume) {
    return BadInput(Quote(path_.string()), " holds checkpoints, up to ",
                    found_.checkpoints.front().Text(),
                    "; add --resume to go on from there, or give another folder");
  }
  checkpoints_ = {found_.checkpoints.begin(), found_.checkpoints.end()};
  taken_ = untidy_ = checkpoints_;
  taken_.insert(found_.set_aside.begin(), found_.set_aside.end());
  taken_.insert(found_.files.begin(), found_.files.end());
  (can_remove_ ? untidy_ : taken_).insert(found_.unfinished.begin(), found_.unfinished.end());
  if (can_remove_) scratch_ = found_.scratch;
  return absl::OkStatus();
}

absl::Status ClaimedFolder::Lock() {
  std::error_code unknown;
  const bool is_new = !fs::exists(path_ / kLockFile, unknown);
  const absl::Status taken = BadInput("another job is saving to ", Quote(path_.string()),
                                      "; wait for it, or give another folder");
  ASSIGN_OR_RETURN(FileDescriptor lock, LockForJob(path_ / kLockFile, taken));
  lock_.emplace(std::move(lock));
  has_made_lock_ = is_new;
  return absl::OkStatus();
}

void ClaimedFolder::EndProbe() {
  if (std::exchange(has_probe_, false)) disk_.Remove(ProbePath(path_, job_token_)).IgnoreError();
}

void ClaimedFolder::Release() {
  EndProbe();
  if (std::exchange(has_made_lock_, false)) disk_.Remove(path_ / kLockFile).IgnoreError();
  lock_.reset();
  RemoveEmptyFolders(std::exchange(made_folders_, {}));
}

Label ClaimedFolder::NextLabel(int64_t step) const {
  const auto later = taken_.lower_bound({step + 1, 0});
  if (later == taken_.begin() || std::prev(later)->step != step) return {step};
  return {step, std::prev(later)->revision + 1};
}

absl::Status ClaimedFolder::BeginSave(Label label) {
  has_made_lock_ = false;
  made_folders_.clear();
  taken_.insert(label);
  untidy_.erase(label);
  absl::Status status;
  for (const std::string& name : std::exchange(scratch_, {})) {
    status.Update(disk_.Remove(path_ / name));
  }
  std::erase_if(untidy_, [&](const Label& each) {
    const absl::Status tidied = Tidy(each);
    status.Update(tidied);
    return tidied.ok();
  });
  return status;
}

absl::Status ClaimedFolder::Tidy(Label label) {
  const fs::path path = path_ / label.Text();
  if (StateOf(path) == State::kUnfinished) return RemoveCheckpoint(disk_, path);
  return MarkFinished(disk_, path);
}

absl::Status ClaimedFolder::SetDamagedAside(Label label) {
  checkpoints_.erase(label);
  return SetAside(disk_, path_ / label.Text());
}

absl::Status ClaimedFolder::KeepSaved(Label label, int64_t keep) {
  absl::Status status = MarkFinished(disk_, path_ / label.Text());
  if (!can_remove_) return status;
  int64_t kept = 1;
  // The files that all which stay have in common. Damage to one of those would spoil them all, so
  // an older checkpoint that lacks one stays too. One that lacks a chain's base lacks all of it.
  std::set<std::string> shared;
  if (keep > 1) shared = BasesOfChainsIn(path_ / label.Text());
  for (const Label& each : std::vector(checkpoints_.rbegin(), checkpoints_.rend())) {
    const fs::path path = path_ / each.Text();
    // One that was moved away or set aside does not count.
    const State state = StateOf(path);
    if (state == State::kCommitted) {
      const std::set<std::string> files = BasesOfChainsIn(path);
      const bool is_fallback =
          std::erase_if(shared, [&](const std::string& name) { return !files.contains(name); }) > 0;
      if (kept++ < keep || is_fallback) continue;
    }
    const absl::Status removed =
        state == State::kSetAside ? absl::OkStatus() : RemoveCheckpoint(disk_, path);
    if (removed.ok()) checkpoints_.erase(each);
    status.Update(removed);
  }
  checkpoints_.insert(label);
  return status;
}

absl::Status ClaimedFolder::DiscardFailed(Label label) {
  if (!can_remove_) return absl::OkStatus();
  absl::Status status = RemoveIfMarked(disk_, path_ / label.Text());
  if (!status.ok()) untidy_.insert(label);
  return status;
}

}  // namespace blockmap::checkpoint

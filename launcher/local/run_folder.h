// The folder of one run: its plan, logs, metrics and weights.
#pragma once

#include <filesystem>
#include <optional>
#include <utility>

#include "absl/status/statusor.h"
#include "base/files.h"
#include "launcher/job/folder_lock.h"
#include "launcher/job/membership.h"
#include "plan/plan.h"
#include "plan/plan_lock.h"

namespace blockmap::launcher {

// "serverlog.0", as Paddle names them.
std::string LogName(Role role, int index);

class RunFolder {
 public:
  // Makes the folder if need be, and keeps other jobs out of it for as long as this lives.
  static absl::StatusOr<RunFolder> Claim(const std::filesystem::path& path);

  // Creates the folders that a run writes in, so that what cannot be written is known beforehand.
  absl::Status CreateSubfolders(NewFolders& folders) const;
  // Nothing else can replace the plan for as long as this lives.
  absl::Status InstallPlan(Plan& plan);

  // Makes room for a new run. An earlier one's weights, logs, metrics and epochs move to
  // earlier/<n>, which is returned; the path is empty if there were none. Nothing is deleted.
  absl::StatusOr<std::filesystem::path> SetEarlierRunAside(bool with_checkpoints = false) const;
  // Where the checkpoints of the run in that folder have moved to.
  std::filesystem::path CheckpointsOf(const std::filesystem::path& earlier) const;
  // What killed trainers have left of the weights.
  void RemovePartialWeights() const;

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path weights() const;
  std::filesystem::path checkpoints() const;
  std::filesystem::path log(Role role, int index) const;
  std::filesystem::path metrics(Role role, int index) const;

 private:
  RunFolder(std::filesystem::path path, FolderLock lock)
      : path_(std::move(path)), lock_(std::move(lock)) {}

  std::filesystem::path path_;
  FolderLock lock_;
  std::optional<PlanLock> plan_lock_;
};

}  // namespace blockmap::launcher

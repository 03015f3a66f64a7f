// Pserver 0's hold on the folder that its job saves to: it names new checkpoints, and removes old
// ones and leftovers. It removes only what it found at the start or has saved itself, and nothing
// before the job's first save, so a job that is refused or only reads leaves the folder as it was.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "base/files.h"
#include "runtime/checkpoint/folder.h"

namespace blockmap::checkpoint {

class ClaimedFolder {
 public:
  // Without `resume`, refuses a folder that holds checkpoints. With it, such a folder need not be
  // writable, since the job may only read. `disk` must outlive the result.
  static absl::StatusOr<std::unique_ptr<ClaimedFolder>> Claim(FileSystem& disk,
                                                              const std::filesystem::path& path,
                                                              bool resume, int64_t job_token);
  ClaimedFolder(const ClaimedFolder&) = delete;
  ClaimedFolder& operator=(const ClaimedFolder&) = delete;
  ~ClaimedFolder() { Release(); }

  // These three never change.
  const Survey& found() const { return found_; }
  const absl::Status& can_save() const { return can_save_; }
  bool can_remove() const { return can_remove_; }

  // Once the other pservers have answered the probe.
  void EndProbe();
  // If no save has begun, takes away what claiming has made.
  void Release();

  // A pserver of an earlier epoch may still be writing to one, so no save takes it over.
  void AvoidLeftovers() { taken_.insert(found_.unfinished.begin(), found_.unfinished.end()); }
  // The first that is free, or only a leftover's. It does not touch the disk.
  Label NextLabel(int64_t step) const;
  // Removes leftovers, but for the one that this save takes over.
  absl::Status BeginSave(Label label);
  // From then on it is not among those that are kept or removed, even if marking it fails.
  absl::Status SetDamagedAside(Label label);
  // Removes all but `keep` checkpoints, of which the new one is always one. If it keeps
  // several and all share a file with the new one, it also keeps the newest that does not.
  absl::Status KeepSaved(Label label, int64_t keep);
  absl::Status DiscardFailed(Label label);

 private:
  ClaimedFolder(FileSystem& disk, std::filesystem::path path, int64_t job_token)
      : disk_(disk), path_(std::move(path)), job_token_(job_token) {}

  absl::Status Look(bool resume);
  absl::Status Lock();
  absl::Status Tidy(Label label);

  FileSystem& disk_;
  const std::filesystem::path path_;
  const int64_t job_token_;
  Survey found_;
  absl::Status can_save_;
  bool can_remove_ = false;

  std::vector<std::filesystem::path> made_folders_;
  bool has_made_lock_ = false;
  bool has_probe_ = false;
  std::optional<FileDescriptor> lock_;

  std::set<Label> taken_;  // A job uses no label twice, even if its save failed.
  std::set<Label> checkpoints_;
  std::set<Label> untidy_;  // These may be unfinished, or still have their markers.
  std::vector<std::string> scratch_;
};

}  // namespace blockmap::checkpoint

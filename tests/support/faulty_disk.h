// A file system that fails when it is told to, and knows what a crash would take away.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/tensors/file_system.h"

namespace blockmap::test {

// The files are real, and no sync is, so it is quick.
class FaultyDisk final : public FileSystem {
 public:
  // Fails the operation that is so many from now, and with `for_good` all that follow.
  void FailAfter(int64_t operations, bool for_good);
  bool has_failed() const { return has_failed_; }
  void LoseLinks() { has_links_ = false; }
  // Asks of each change that was not synced whether it is lost, since a real disk may keep a later
  // one and lose an earlier. A file whose bytes are lost keeps half of them.
  void Crash(absl::FunctionRef<bool()> is_lost);

  absl::Status CreateFolder(const Path& path) override;
  absl::StatusOr<std::unique_ptr<WritableFile>> Create(const Path& path) override;
  absl::Status SyncFolder(const Path& path) override;
  // Always fails, as on an object store.
  absl::Status Rename(const Path& from, const Path& to) override;
  absl::Status Link(const Path& from, const Path& to) override;
  absl::Status Remove(const Path& path) override;

 private:
  class File;
  struct Change {
    enum Kind { kName, kBytes, kRemoval } kind;
    Path path;
    std::string bytes;  // Of a file that was removed.
  };

  absl::Status Count(const Path& path);
  void RemoveFile(const Path& path);

  std::optional<int64_t> left_;
  bool is_for_good_ = false;
  bool has_failed_ = false;
  bool has_links_ = true;
  std::vector<Change> unsynced_;
};

}  // namespace blockmap::test

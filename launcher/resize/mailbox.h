// How `blockmap resize` asks a job's launcher for pservers: by two files in the job's folder, so
// that whoever may write there may resize, from any machine that sees it.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "launcher/job/folder_lock.h"

namespace blockmap::launcher {

struct LauncherRequest {
  enum class Kind {
    // Have a pserver listening for each of the first `number` indexes. The answer lists them.
    kStart,
    // Wait for the epoch `number`, and end the pservers for which the job then has no place.
    kSettle,
  };

  Kind kind = Kind::kStart;
  int64_t number = 0;
  uint64_t id = 0;  // Tells its answer from one that an earlier asker has left.
};

// The endpoints of kStart.
using LauncherAnswer = absl::StatusOr<std::vector<std::string>>;

// Whether a launcher is running there, and takes requests.
bool HasLauncher(const std::filesystem::path& folder);

// The launcher's end. It leaves no file behind.
class LauncherMailbox {
 public:
  static absl::StatusOr<LauncherMailbox> Open(const std::filesystem::path& folder);
  LauncherMailbox(LauncherMailbox&& other) noexcept;
  ~LauncherMailbox();

  std::optional<LauncherRequest> Take() const;
  void Answer(const LauncherRequest& request, const LauncherAnswer& answer) const;

 private:
  LauncherMailbox(std::filesystem::path path, FolderLock lock)
      : path_(std::move(path)), lock_(std::move(lock)) {}

  std::filesystem::path path_;
  std::optional<FolderLock> lock_;
};

// The other end, which keeps a second resize out for as long as it lives.
class LauncherClient {
 public:
  static absl::StatusOr<LauncherClient> Open(const std::filesystem::path& folder);

  LauncherAnswer Ask(LauncherRequest request, std::chrono::milliseconds timeout) const;

 private:
  LauncherClient(std::filesystem::path folder, FolderLock lock)
      : folder_(std::move(folder)), lock_(std::move(lock)) {}

  std::filesystem::path folder_;
  FolderLock lock_;
};

}  // namespace blockmap::launcher

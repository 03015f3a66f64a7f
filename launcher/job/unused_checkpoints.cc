#include "launcher/job/unused_checkpoints.h"

#include <unistd.h>

#include <vector>

#include "runtime/job/job_folders.h"

namespace blockmap::launcher {
namespace {

bool RemoveIfUnused(const std::filesystem::path& folder) {
  std::error_code error;
  std::vector<std::filesystem::path> scratch;  // Locks and the like, whose names no checkpoint has.
  for (const std::filesystem::directory_entry& entry :
       std::filesystem::directory_iterator(folder, error)) {
    if (!entry.path().filename().string().starts_with('.')) return false;
    scratch.push_back(entry.path());
  }
  for (const std::filesystem::path& each : scratch) std::filesystem::remove_all(each, error);
  return rmdir(folder.c_str()) == 0;
}

}  // namespace

void RemoveUnusedDefaultCheckpoints(const std::filesystem::path& folder) {
  for (const int job : JobsWithFolders(folder)) {
    if (RemoveIfUnused(FolderOfJob(folder, job)) && job == 1) rmdir(folder.parent_path().c_str());
  }
}

}  // namespace blockmap::launcher

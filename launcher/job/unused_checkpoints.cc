#include "launcher/job/unused_checkpoints.h"

#include <unistd.h>

#include <vector>

#include "runtime/job/job_folders.h"

namespace blockmap::launcher {
namespace {

void RemoveIfUnused(const std::filesystem::path& folder) {
  std::error_code error;
  std::vector<std::filesystem::path> scratch;  // Locks and the like, whose names no checkpoint has.
  for (const std::filesystem::directory_entry& entry :
       std::filesystem::directory_iterator(folder, error)) {
    if (!entry.path().filename().string().starts_with('.')) return;
    scratch.push_back(entry.path());
  }
  for (const std::filesystem::path& each : scratch) std::filesystem::remove_all(each, error);
  rmdir(folder.c_str());
}

}  // namespace

void RemoveUnusedDefaultCheckpoints(const std::filesystem::path& folder) {
  for (const int job : JobsWithFolders(folder)) RemoveIfUnused(FolderOfJob(folder, job));
  // Pserver 0 removes both itself, but may have been killed after the first.
  rmdir(folder.parent_path().c_str());
}

}  // namespace blockmap::launcher

#include "launcher/manifests/restart_mark.h"

#include <vector>

#include "base/files.h"
#include "base/hash.h"
#include "base/status.h"
#include "runtime/checkpoint/folder.h"

namespace blockmap::launcher {

absl::StatusOr<bool> MarkCheckpointsAsOwn(const std::filesystem::path& folder,
                                          const std::string& job_id) {
  const std::filesystem::path mark = folder / (".job-" + HashText(StableHash(job_id)));
  std::error_code absent;
  if (std::filesystem::exists(mark, absent)) return true;
  ASSIGN_OR_RETURN(const std::vector<checkpoint::Label> labels, checkpoint::List(folder));
  if (!labels.empty()) return false;
  RETURN_IF_ERROR(FileSystem::Real().CreateFolder(folder));
  // The job's other pservers do the same, and an object store lets only one of them write it.
  const absl::Status written = WriteFile(mark, "");
  if (!written.ok() && !std::filesystem::exists(mark, absent)) return written;
  return true;
}

}  // namespace blockmap::launcher

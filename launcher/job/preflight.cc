#include "launcher/job/preflight.h"

#include <unistd.h>

#include <cerrno>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "base/exists.h"
#include "base/output_paths.h"
#include "base/status.h"
#include "base/text.h"
#include "launcher/job/folder_lock.h"
#include "plan/profile.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/initial_values.h"
#include "runtime/checkpoint/reader.h"
#include "runtime/metrics/trace_file.h"
#include "runtime/server/table_store.h"

namespace blockmap::launcher {
namespace {

namespace fs = std::filesystem;

absl::Status CheckProfilePath(const fs::path& path) {
  if (path.empty()) return absl::OkStatus();
  RETURN_IF_ERROR(CheckCanWriteFile(path));
  if (!Exists(path)) return absl::OkStatus();
  if (!fs::is_regular_file(path)) {
    return BadInput(Quote(path.string()), " is not a plain file; give --write-profile one");
  }
  ASSIGN_OR_RETURN(const std::string start, ReadFileStart(path, 4096));
  if (IsProfileOrEmpty(start)) return absl::OkStatus();
  return BadInput(Quote(path.string()), " holds something other than a profile as pservers write ",
                  "it; give --write-profile another file");
}

absl::Status CheckCheckpointsFolder(const fs::path& folder) {
  const std::string name = Quote(folder.string());
  RETURN_IF_ERROR(checkpoint::CheckIsFolderForCheckpoints(folder));
  // A job that only reads the checkpoints that are there may do without writing.
  if (const absl::Status status = CheckCanWriteFolder(folder); !status.ok()) {
    return checkpoint::LooksLikeCheckpoints(folder) ? absl::OkStatus() : status;
  }
  return FolderLock::CheckIsFree(
      folder / ".lock",
      BadInput("another job is saving to ", name, "; wait for it, or give another folder"));
}

absl::Status CheckCanResume(const fs::path& path, const BlockMap& map,
                            std::optional<uint64_t> seed) {
  const absl::StatusOr<checkpoint::Manifest> manifest = checkpoint::ReadManifest(path);
  if (!manifest.ok()) return absl::OkStatus();  // The pservers may find an older one whole.
  absl::Status fault = checkpoint::CheckSameModel(*manifest, map);
  if (fault.ok() && seed) fault = server::CheckSameSeed(*manifest, *seed);
  return checkpoint::NamingCheckpoint(path, fault);
}

absl::Status CheckCanContinue(const CheckpointOptions& saving, const BlockMap* map) {
  ASSIGN_OR_RETURN(const fs::path path, checkpoint::Locate(saving.continue_from));
  const absl::StatusOr<checkpoint::Manifest> manifest = checkpoint::ReadManifest(path);
  absl::Status fault = manifest.status();
  if (fault.ok() && map != nullptr) {
    fault = checkpoint::MatchModel(*manifest, *map, saving.model_changes).status();
  }
  return fault.ok() ? fault : BadInput(checkpoint::NamingCheckpoint(path, fault).message());
}

}  // namespace

absl::Status CheckTracePath(const fs::path& path) {
  if (path.empty()) return absl::OkStatus();
  return Exists(path) ? CheckTraceFile(path) : CheckCanWriteFile(path);
}

absl::Status CheckPserverOutputs(const PserverOptions& options) {
  const CheckpointOptions& saving = options.checkpoints;
  NewFolders folders;
  // A job that turns out to have no table never uses its folder.
  if (!saving.folder.empty() && !saving.only_for_tables) {
    RETURN_IF_ERROR(CheckCheckpointsFolder(saving.folder));
    // The profile may lie in it.
    if (!options.job.profile.empty()) RETURN_IF_ERROR(folders.Create(saving.folder));
  }
  return CheckProfilePath(options.job.profile);
}

absl::Status CheckPserverInputs(const PserverOptions& options, const BlockMap* map) {
  if (!options.init.empty()) {
    if (access(options.init.c_str(), R_OK) != 0) return FileError("read", options.init, errno);
    if (map != nullptr) RETURN_IF_ERROR(OpenInitialValues(options.init, *map).status());
  }
  const CheckpointOptions& saving = options.checkpoints;
  std::vector<checkpoint::Label> labels;
  if (saving.resume) {
    ASSIGN_OR_RETURN(labels, checkpoint::List(saving.folder));
  }
  if (labels.empty()) {
    return saving.continue_from.empty() ? absl::OkStatus() : CheckCanContinue(saving, map);
  }
  if (map == nullptr) return absl::OkStatus();
  return CheckCanResume(saving.folder / labels.front().Text(), *map, options.seed);
}

absl::Status CheckProgramExists(const std::string& program, const std::string& search_path) {
  std::vector<std::string> folders = {""};
  if (!absl::StrContains(program, '/')) folders = absl::StrSplit(search_path, ':');
  int error = ENOENT;
  for (const std::string& folder : folders) {
    const fs::path file = fs::path(folder) / program;
    if (!Exists(file)) continue;
    if (fs::is_regular_file(file) && access(file.c_str(), X_OK) == 0) return absl::OkStatus();
    error = EACCES;
  }
  return FileError("run", program, error);
}

}  // namespace blockmap::launcher

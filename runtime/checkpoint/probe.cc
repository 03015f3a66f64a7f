#include "runtime/checkpoint/probe.h"

#include "base/hash.h"
#include "base/status.h"
#include "base/text.h"

namespace blockmap::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr const char* kProbePrefix = ".saving-";

absl::StatusOr<ProbeResult> WriteProbe(FileSystem& disk, const fs::path& folder,
                                       const WriterId& writer) {
  const fs::path probe = ProbePath(folder, writer.job_token);
  const fs::path file = probe / absl::StrCat("pserver_", writer.pserver);
  absl::Status status = MarkUnfinished(disk, probe, writer);
  if (status.ok()) status = WriteText(disk, file, "A trial of saving.\n", /*sync=*/true);
  if (status.ok()) return ProbeResult{.can_remove = disk.Remove(file).ok()};
  return CannotSaveIn(folder, status);
}

}  // namespace

fs::path ProbePath(const fs::path& folder, int64_t job_token) {
  return folder / (kProbePrefix + HashText(job_token));
}

bool IsScratchName(const std::string& name) {
  return name.starts_with(kProbePrefix) || name.starts_with(".removing-");
}

absl::Status CannotSaveIn(const fs::path& folder, const absl::Status& cause) {
  return BadInput("no checkpoint can be saved in ", Quote(folder.string()), ": ", cause.message(),
                  "; give --checkpoints a folder that every pserver can write to, and one that ",
                  "can only be read to --continue-from");
}

absl::StatusOr<ProbeResult> StartProbe(FileSystem& disk, const fs::path& folder,
                                       int64_t job_token) {
  return WriteProbe(disk, folder, {job_token, 0});
}

absl::Status AnswerProbe(FileSystem& disk, const fs::path& folder, const WriterId& writer) {
  const std::vector<fs::path> missing = MissingFolders(folder);
  // This host may remember the folder as absent, or as another, from before pserver 0 made it.
  disk.CreateFolder(folder).IgnoreError();
  const fs::path sign =
      ProbePath(folder, writer.job_token) / WriterId{writer.job_token, 0}.MarkerName();
  // If it cannot be told, as for lack of permission, the write says why.
  if (std::error_code unknown; fs::exists(sign, unknown) || unknown) {
    return WriteProbe(disk, folder, writer).status();
  }
  RemoveEmptyFolders(missing);
  return BadInput(Quote(folder.string()), " is not the folder that pserver 0 saves to; give ",
                  "--checkpoints a folder that all pservers share, such as one on NFS");
}

}  // namespace blockmap::checkpoint

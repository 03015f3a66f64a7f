#include "transpiler/staged_dumps.h"

#include "base/files.h"
#include "base/output_paths.h"
#include "base/status.h"
#include "base/temporary_folder.h"

namespace blockmap {
namespace {

namespace fs = std::filesystem;

absl::Status CopyFiles(const fs::path& from, const fs::path& to) {
  std::error_code error;
  fs::create_directories(to, error);
  if (!error)
    fs::copy(from, to, fs::copy_options::overwrite_existing | fs::copy_options::recursive, error);
  if (!error) return absl::OkStatus();
  // The work is done by now, so this is a failure and no refusal.
  return absl::UnavailableError(FileError("write in", to, error.value()).message());
}

}  // namespace

absl::Status WithStagedDumps(const TranspileOptions& options,
                             absl::FunctionRef<absl::Status(const TranspileOptions&)> work) {
  if (options.dump_dir.empty()) return work(options);
  RETURN_IF_ERROR(CheckCanWriteFolder(options.dump_dir));
  ASSIGN_OR_RETURN(const TemporaryFolder staging, TemporaryFolder::Create());
  TranspileOptions staged = options;
  staged.dump_dir = staging.path();
  absl::Status status = work(staged);
  if (!absl::IsInvalidArgument(status)) status.Update(CopyFiles(staging.path(), options.dump_dir));
  return status;
}

}  // namespace blockmap

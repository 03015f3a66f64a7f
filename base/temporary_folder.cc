#include "base/temporary_folder.h"

#include <cerrno>
#include <cstdlib>
#include <string>

#include "base/files.h"
#include "base/status.h"

namespace blockmap {

absl::StatusOr<TemporaryFolder> TemporaryFolder::Create() {
  std::error_code error;
  std::string path = std::filesystem::temp_directory_path(error) / "blockmap-XXXXXX";
  if (error) return BadInput("TMPDIR, or else /tmp, must be a folder: ", error.message());
  if (mkdtemp(path.data()) == nullptr) return FileError("create", path, errno);
  return TemporaryFolder(path);
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace blockmap

#include "launcher/manifests/own_file.h"

#include <fcntl.h>

#include <cerrno>

#include "absl/strings/match.h"
#include "base/files.h"
#include "base/output_paths.h"
#include "base/status.h"
#include "base/text.h"
#include "runtime/tensors/file_system.h"

namespace blockmap::launcher {

namespace fs = std::filesystem;

absl::Status CheckIsOursToWrite(const fs::path& path) {
  if (std::error_code absent; !fs::exists(path, absent)) return absl::OkStatus();
  if (fs::is_regular_file(path)) {
    ASSIGN_OR_RETURN(const std::string head, ReadFileStart(path, 1024));
    if (head.empty() || absl::StrContains(head, kOwnFileMark)) return absl::OkStatus();
  }
  return BadInput(Quote(path.string()), " is there already, and is not from blockmap; move it, ",
                  "or name another");
}

absl::Status WriteOwnFile(const fs::path& path, absl::string_view text, fs::perms permissions) {
  RETURN_IF_ERROR(CheckIsOursToWrite(path));
  NewFolders folders;
  RETURN_IF_ERROR(folders.Create(fs::absolute(path).parent_path()));
  return WriteWhole(path, [&](const fs::path& part) {
    const FileDescriptor file(
        open(part.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, static_cast<int>(permissions)));
    return file.get() < 0 ? FileError("write", path, errno) : WriteFile(part, text);
  });
}

}  // namespace blockmap::launcher

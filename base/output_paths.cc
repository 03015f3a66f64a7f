#include "base/output_paths.h"

#include <unistd.h>

#include <cerrno>

#include "base/files.h"

namespace blockmap {
namespace {

namespace fs = std::filesystem;

bool Exists(const fs::path& path) {
  std::error_code absent;
  return fs::exists(fs::symlink_status(path, absent));
}

// The dot makes it fail for what is not a folder.
bool CanWriteIn(const fs::path& folder) { return access((folder / ".").c_str(), W_OK) == 0; }

}  // namespace

absl::Status CheckCanWriteFolder(const fs::path& path) {
  fs::path nearest = fs::absolute(path);
  while (!Exists(nearest)) nearest = nearest.parent_path();
  const char* const verb = Exists(path) ? "write in" : "create the folder";
  return CanWriteIn(nearest) ? absl::OkStatus() : FileError(verb, path, errno);
}

absl::Status CheckCanWriteFile(const fs::path& path) {
  std::error_code absent;
  if (fs::is_directory(path, absent)) return FileError("write", path, EISDIR);
  const bool can_write =
      fs::exists(path, absent) ? access(path.c_str(), W_OK) == 0 : CanWriteIn(path.parent_path());
  return can_write ? absl::OkStatus() : FileError("write", path, errno);
}

NewFolders::~NewFolders() {
  for (; !created_.empty(); created_.pop_back()) rmdir(created_.back().c_str());
}

absl::Status NewFolders::Create(const fs::path& path) {
  fs::path folder;
  for (const fs::path& name : fs::absolute(path)) {
    folder /= name;
    std::error_code error;
    if (fs::is_directory(folder, error)) continue;
    if (fs::create_directory(folder, error)) created_.push_back(folder);
    if (error) {
      return FileError("create the folder", path,
                       error.value() == EEXIST ? ENOTDIR : error.value());
    }
  }
  return absl::OkStatus();
}

}  // namespace blockmap

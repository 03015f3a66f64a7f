#include "runtime/tensors/file_system.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "absl/strings/str_replace.h"
#include "transpiler/base/files.h"
#include "transpiler/base/status.h"
#include "transpiler/base/text.h"

namespace blockmap {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kWriteBackBytes = int64_t{16} << 20;
// How far back pages are looked at, since the disk may lag.
constexpr int64_t kCachedBytes = 16 * kWriteBackBytes;

class RealFile final : public WritableFile {
 public:
  RealFile(fs::path path, FileDescriptor file) : path_(std::move(path)), file_(std::move(file)) {}

  absl::Status Write(std::span<const std::byte> bytes) override {
    unsynced_bytes_ += std::ssize(bytes);
    while (!bytes.empty()) {
      const ssize_t written = write(file_.get(), bytes.data(), bytes.size());
      if (written < 0 && errno != EINTR) return FileError("write", path_, errno);
      bytes = bytes.subspan(std::max<ssize_t>(written, 0));
    }
    // The disk then works while we do, and not only in the sync. What it has taken leaves the page
    // cache, whose pages are used again, and do not count against a container's memory.
    if (unsynced_bytes_ >= kWriteBackBytes) {
      sync_file_range(file_.get(), position_, unsynced_bytes_, SYNC_FILE_RANGE_WRITE);
      position_ += std::exchange(unsynced_bytes_, 0);
      const int64_t first = std::max<int64_t>(position_ - kCachedBytes, 0);
      posix_fadvise(file_.get(), first, position_ - first, POSIX_FADV_DONTNEED);
    }
    return absl::OkStatus();
  }

  absl::Status Close(bool sync) override {
    if ((sync && fsync(file_.get()) != 0) || close(file_.Release()) != 0) {
      return FileError("write", path_, errno);
    }
    return absl::OkStatus();
  }

 private:
  const fs::path path_;
  FileDescriptor file_;
  int64_t position_ = 0;
  int64_t unsynced_bytes_ = 0;
};

class RealFileSystem final : public FileSystem {
 public:
  absl::Status CreateFolder(const Path& path) override {
    std::error_code error;
    fs::create_directories(path, error);
    return error ? FileError("create the folder", path, error.value()) : absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<WritableFile>> Create(const Path& path) override {
    FileDescriptor file(
        open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0666));
    if (file.get() < 0) return FileError("write", path, errno);
    return std::make_unique<RealFile>(path, std::move(file));
  }

  absl::Status SyncFolder(const Path& path) override {
    const FileDescriptor folder(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    // EINVAL is from a file system whose folders need no sync, or have none.
    if (folder.get() >= 0 && (fsync(folder.get()) == 0 || errno == EINVAL)) return absl::OkStatus();
    return FileError("sync", path, errno);
  }

  absl::Status Rename(const Path& from, const Path& to) override {
    return rename(from.c_str(), to.c_str()) == 0 ? absl::OkStatus() : FileError("write", to, errno);
  }

  absl::Status Remove(const Path& path) override {
    std::error_code error;
    fs::remove_all(path, error);
    return error ? FileError("remove", path, error.value()) : absl::OkStatus();
  }
};

}  // namespace

FileSystem& FileSystem::Real() {
  static RealFileSystem real;
  return real;
}

absl::Status WriteWhole(const fs::path& path,
                        absl::FunctionRef<absl::Status(const fs::path&)> write) {
  std::error_code error;
  fs::path target = fs::weakly_canonical(fs::absolute(path), error);
  if (error) return FileError("write", path, error.value());
  if (!target.has_filename()) target = target.parent_path();
  if (fs::is_other(target, error)) {
    return BadInput(Quote(path.string()), " is a pipe or a device; name a file");
  }
  if (target == fs::current_path(error)) {
    return BadInput("the current folder cannot be replaced; name a new one");
  }
  FileSystem& disk = FileSystem::Real();
  const std::string suffix = absl::StrCat(kPartialInfix, getpid());
  const fs::path partial = target.string() + suffix;
  absl::Status status = write(partial);
  if (status.ok()) status = disk.Rename(partial, target);
  if (status.ok()) return disk.SyncFolder(target.parent_path());
  disk.Remove(partial).IgnoreError();
  return {status.code(), absl::StrReplaceAll(status.message(), {{suffix, ""}})};
}

}  // namespace blockmap

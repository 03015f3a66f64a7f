#include "runtime/tensors/file_system.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "absl/strings/str_replace.h"
#include "base/files.h"
#include "base/status.h"
#include "base/text.h"

namespace blockmap {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kWriteBackBytes = int64_t{16} << 20;
// How far back pages are looked at, since the disk may lag.
constexpr int64_t kCachedBytes = 16 * kWriteBackBytes;
constexpr size_t kCopyPieceBytes = size_t{4} << 20;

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
    // mkdir asks the server, while create_directories first believes what the client has cached.
    if (mkdir(path.c_str(), 0777) == 0) return absl::OkStatus();
    std::error_code error;
    fs::create_directories(path, error);
    return error ? FileError("create the folder", path, error.value()) : absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<WritableFile>> Create(const Path& path) override {
    constexpr int kFlags = O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC;
    // O_EXCL asks the server too, so a cached name cannot lead to a file that was moved or removed.
    int opened = open(path.c_str(), kFlags | O_EXCL, 0666);
    if (opened < 0 && errno == EEXIST) opened = open(path.c_str(), kFlags | O_TRUNC, 0666);
    FileDescriptor file(opened);
    if (file.get() < 0) return FileError("write", path, errno);
    return std::make_unique<RealFile>(path, std::move(file));
  }

  absl::Status SyncFolder(const Path& path) override {
    const FileDescriptor folder(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    // One that may be entered and not listed, as the parent of home folders often is, cannot be
    // opened for a sync.
    if (folder.get() < 0 && errno == EACCES) return absl::OkStatus();
    // EINVAL and ENOTSUP are from a file system whose folders need no sync, or have none.
    if (folder.get() >= 0 && (fsync(folder.get()) == 0 || errno == EINVAL || errno == ENOTSUP)) {
      return absl::OkStatus();
    }
    return FileError("sync", path, errno);
  }

  absl::Status Rename(const Path& from, const Path& to) override {
    return rename(from.c_str(), to.c_str()) == 0 ? absl::OkStatus() : FileError("write", to, errno);
  }

  absl::Status Link(const Path& from, const Path& to) override {
    if (linkat(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), AT_SYMLINK_FOLLOW) == 0) {
      return absl::OkStatus();
    }
    const int error = errno;
    if (error == EEXIST) return absl::OkStatus();
    const absl::Status status = FileError("link", from, error);
    const bool has_no_links =
        error == EPERM || error == ENOTSUP || error == ENOSYS || error == EXDEV || error == EMLINK;
    return has_no_links ? absl::UnimplementedError(status.message()) : status;
  }

  absl::Status Remove(const Path& path) override {
    std::error_code error;
    fs::remove_all(path, error);
    // An object store refuses to remove a folder, which goes by itself with its last file.
    if (std::error_code gone;
        error == std::errc::operation_not_permitted &&
        (!fs::exists(path, gone) || (fs::is_directory(path, gone) && fs::is_empty(path, gone)))) {
      return absl::OkStatus();
    }
    return error ? FileError("remove", path, error.value()) : absl::OkStatus();
  }
};

// Mountpoint for S3 gives the first three, and gcsfuse EMFILE for a folder that holds files.
bool MeansNoRename(int error) {
  return error == ENOSYS || error == ENOTSUP || error == EPERM || error == EMFILE || error == EXDEV;
}

absl::Status CopyFile(FileSystem& disk, const fs::path& from, const fs::path& to) {
  const FileDescriptor in(open(from.c_str(), O_RDONLY | O_CLOEXEC));
  if (in.get() < 0) return FileError("read", from, errno);
  ASSIGN_OR_RETURN(const std::unique_ptr<WritableFile> out, disk.Create(to));
  std::vector<std::byte> piece(kCopyPieceBytes);
  while (const ssize_t got = read(in.get(), piece.data(), piece.size())) {
    if (got < 0 && errno != EINTR) return FileError("read", from, errno);
    RETURN_IF_ERROR(out->Write(std::span(piece).first(std::max<ssize_t>(got, 0))));
  }
  return out->Close(/*sync=*/true);
}

absl::Status CopyTree(FileSystem& disk, const fs::path& from, const fs::path& to) {
  if (std::error_code no_folder; !fs::is_directory(from, no_folder))
    return CopyFile(disk, from, to);
  RETURN_IF_ERROR(disk.CreateFolder(to));
  ASSIGN_OR_RETURN(const std::vector<std::string> names, NamesIn(from));
  for (const std::string& name : names) RETURN_IF_ERROR(CopyTree(disk, from / name, to / name));
  return disk.SyncFolder(to);
}

// It replaces what a rename would: a file with a file, and an empty folder with a folder.
absl::Status ClearForCopy(const fs::path& from, const fs::path& to) {
  std::error_code absent;
  if (!fs::exists(to, absent)) return absl::OkStatus();
  if (fs::is_directory(from, absent)) {
    const bool is_free = fs::is_directory(to, absent) && fs::is_empty(to, absent);
    return is_free ? absl::OkStatus() : FileError("write", to, EEXIST);
  }
  return unlink(to.c_str()) == 0 ? absl::OkStatus() : FileError("replace", to, errno);
}

}  // namespace

FileSystem& FileSystem::Real() {
  static RealFileSystem real;
  return real;
}

absl::Status WriteText(FileSystem& disk, const fs::path& path, absl::string_view text, bool sync) {
  ASSIGN_OR_RETURN(const std::unique_ptr<WritableFile> file, disk.Create(path));
  RETURN_IF_ERROR(file->Write(std::as_bytes(std::span(text))));
  return file->Close(sync);
}

absl::StatusOr<std::vector<std::string>> NamesIn(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  if (error && error != std::errc::no_such_file_or_directory) {
    return FileError("read", folder, error.value());
  }
  return names;
}

std::vector<fs::path> MissingFolders(const fs::path& folder) {
  std::vector<fs::path> missing;
  std::error_code error;
  for (fs::path path = fs::absolute(folder, error);
       path.has_relative_path() &&
       fs::symlink_status(path, error).type() == fs::file_type::not_found;
       path = path.parent_path()) {
    if (path.has_filename()) missing.push_back(path);
  }
  return missing;
}

void RemoveEmptyFolders(std::span<const fs::path> folders) {
  for (const fs::path& folder : folders) rmdir(folder.c_str());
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
  if (status.ok()) {
    if (rename(partial.c_str(), target.c_str()) == 0) return disk.SyncFolder(target.parent_path());
    status =
        MeansNoRename(errno) ? ClearForCopy(partial, target) : FileError("write", target, errno);
  }
  if (status.ok()) {
    if (const absl::Status copied = CopyTree(disk, partial, target); !copied.ok()) {
      disk.Remove(target).IgnoreError();
      return {copied.code(),
              absl::StrCat(copied.message(), "; all of it is in ", Quote(partial.string()))};
    }
    status = disk.SyncFolder(target.parent_path());
  }
  disk.Remove(partial).IgnoreError();
  return {status.code(), absl::StrReplaceAll(status.message(), {{suffix, ""}})};
}

}  // namespace blockmap

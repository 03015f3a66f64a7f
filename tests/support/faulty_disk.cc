#include "tests/support/faulty_disk.h"

#include <algorithm>
#include <cerrno>

#include "base/files.h"
#include "base/log.h"
#include "base/status.h"

namespace blockmap::test {

namespace fs = std::filesystem;

class FaultyDisk::File final : public WritableFile {
 public:
  File(FaultyDisk& disk, Path path, std::unique_ptr<WritableFile> real)
      : disk_(disk), path_(std::move(path)), real_(std::move(real)) {}

  absl::Status Write(std::span<const std::byte> bytes) override {
    absl::Status status = disk_.Count(path_);
    status.Update(real_->Write(bytes.first(status.ok() ? bytes.size() : bytes.size() / 2)));
    return status;
  }

  absl::Status Close(bool sync) override {
    RETURN_IF_ERROR(disk_.Count(path_));
    std::erase_if(disk_.unsynced_, [&](const Change& change) {
      return sync && change.kind == Change::kBytes && change.path == path_;
    });
    return real_->Close(false);
  }

 private:
  FaultyDisk& disk_;
  const Path path_;
  const std::unique_ptr<WritableFile> real_;
};

void FaultyDisk::FailAfter(int64_t operations, bool for_good) {
  left_ = operations;
  is_for_good_ = for_good;
}

absl::Status FaultyDisk::Count(const Path& path) {
  const bool is_due = left_ && (*left_)-- == 0;
  has_failed_ |= is_due;
  return is_due || (has_failed_ && is_for_good_) ? FileError("write", path, ENOSPC)
                                                 : absl::OkStatus();
}

absl::Status FaultyDisk::CreateFolder(const Path& path) {
  RETURN_IF_ERROR(Count(path));
  if (!fs::exists(path)) unsynced_.push_back({Change::kName, path});
  return Real().CreateFolder(path);
}

absl::StatusOr<std::unique_ptr<WritableFile>> FaultyDisk::Create(const Path& path) {
  RETURN_IF_ERROR(Count(path));
  ASSIGN_OR_RETURN(std::unique_ptr<WritableFile> real, Real().Create(path));
  unsynced_.push_back({Change::kName, path});
  unsynced_.push_back({Change::kBytes, path});
  return std::make_unique<File>(*this, path, std::move(real));
}

absl::Status FaultyDisk::SyncFolder(const Path& path) {
  RETURN_IF_ERROR(Count(path));
  std::erase_if(unsynced_, [&](const Change& change) {
    std::error_code gone;
    return change.kind != Change::kBytes && fs::equivalent(change.path.parent_path(), path, gone);
  });
  return absl::OkStatus();
}

absl::Status FaultyDisk::Rename(const Path& /*from*/, const Path& to) {
  return FileError("write", to, ENOSYS);
}

absl::Status FaultyDisk::Link(const Path& from, const Path& to) {
  if (!has_links_) return absl::UnimplementedError("no links");
  RETURN_IF_ERROR(Count(to));
  if (!fs::exists(to)) unsynced_.push_back({Change::kName, to});
  return Real().Link(from, to);
}

void FaultyDisk::RemoveFile(const Path& path) {
  if (!fs::is_regular_file(path)) return;
  unsynced_.push_back({Change::kRemoval, path, ReadFile(path).value()});
  fs::remove(path);
}

// A folder goes file by file, and so may be broken off.
absl::Status FaultyDisk::Remove(const Path& path) {
  for (const std::string& name : NamesIn(path).value_or(std::vector<std::string>())) {
    RETURN_IF_ERROR(Count(path / name));
    RemoveFile(path / name);
  }
  RETURN_IF_ERROR(Count(path));
  RemoveFile(path);
  return Real().Remove(path);
}

void FaultyDisk::Crash(absl::FunctionRef<bool()> is_lost) {
  for (; !unsynced_.empty(); unsynced_.pop_back()) {
    const Change& change = unsynced_.back();
    if (!is_lost()) continue;
    if (change.kind == Change::kName) {
      fs::remove_all(change.path);
    } else if (change.kind == Change::kBytes && fs::exists(change.path)) {
      fs::resize_file(change.path, fs::file_size(change.path) / 2);
    } else if (change.kind == Change::kRemoval && !fs::exists(change.path)) {
      fs::create_directories(change.path.parent_path());
      CHECK(WriteFile(change.path, change.bytes).ok());
    }
  }
}

}  // namespace blockmap::test

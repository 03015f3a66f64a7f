#include "tests/support/faulty_disk.h"

#include <algorithm>
#include <cerrno>

#include "transpiler/base/files.h"
#include "transpiler/base/status.h"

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

void FaultyDisk::Move(const Path& from, const Path& to) {
  std::error_code gone;
  fs::rename(from, to, gone);
  for (Change& change : unsynced_) {
    if (change.path.parent_path() == from) change.path = to / change.path.filename();
  }
}

absl::Status FaultyDisk::Rename(const Path& from, const Path& to) {
  RETURN_IF_ERROR(Count(to));
  if (!fs::exists(from) || fs::exists(to)) return FileError("write", to, EEXIST);
  Move(from, to);
  unsynced_.push_back({Change::kRename, to, from});
  return absl::OkStatus();
}

absl::Status FaultyDisk::Remove(const Path& path) {
  absl::Status status = Count(path);
  if (status.ok()) return Real().Remove(path);
  // A removal that is broken off has got somewhere.
  if (!is_for_good_ || *left_ == -1) Real().Remove(path / "pserver_0.safetensors").IgnoreError();
  return status;
}

void FaultyDisk::Crash(bool keeps_renames) {
  while (!unsynced_.empty()) {
    const Change change = unsynced_.back();
    unsynced_.pop_back();
    std::error_code gone;
    if (change.kind == Change::kBytes) fs::resize_file(change.path, 0, gone);
    if (change.kind == Change::kName) fs::remove_all(change.path, gone);
    if (change.kind == Change::kRename && !keeps_renames) Move(change.path, change.from);
  }
}

}  // namespace blockmap::test

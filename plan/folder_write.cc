#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <optional>
#include <system_error>

#include "absl/container/flat_hash_set.h"
#include "base/files.h"
#include "base/hash.h"
#include "base/output_paths.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/codec/codec.h"
#include "plan/folder.h"
#include "plan/folder_layout.h"
#include "plan/map_json.h"
#include "plan/map_text.h"
#include "plan/plan_lock.h"

namespace blockmap {
namespace {

namespace fs = std::filesystem;
using Names = absl::flat_hash_set<std::string>;
using Approve = absl::FunctionRef<absl::Status()>;

fs::file_status EntryStatus(const fs::path& path) {
  std::error_code absent;
  return fs::symlink_status(path, absent);
}

absl::Status InTheWay(const fs::path& path) {
  return BadInput(Quote(path.string()),
                  " is in the way, and blockmap did not write it; move it, or write the plan to "
                  "another folder");
}

absl::Status Rename(const fs::path& from, const fs::path& to) {
  return std::rename(from.c_str(), to.c_str()) == 0 ? absl::OkStatus()
                                                    : FileError("write", to, errno);
}

absl::Status Remove(const fs::path& path) {
  return std::remove(path.c_str()) == 0 || errno == ENOENT ? absl::OkStatus()
                                                           : FileError("remove", path, errno);
}

// Keeps other writers out. It locks a file, since NFS does not show one host's lock on a folder to
// another. The file exists only while it is held, or after its holder was killed.
class WriterLock {
 public:
  explicit WriterLock(fs::path path) : path_(std::move(path)) {}
  WriterLock(const WriterLock&) = delete;
  WriterLock& operator=(const WriterLock&) = delete;
  ~WriterLock() {
    if (held_) unlink(path_.c_str());
  }

  absl::Status Take() {
    while (!held_) {
      FileDescriptor file(open(path_.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666));
      if (file.get() < 0 && (errno == ELOOP || errno == EISDIR)) return InTheWay(path_);
      struct stat opened {};
      if (file.get() < 0 || fstat(file.get(), &opened) != 0) {
        return FileError("write in", path_.parent_path(), errno);
      }
      if (!S_ISREG(opened.st_mode) || opened.st_size != 0) return InTheWay(path_);
      // Any other failure means a file system without locks, where one writer at a time still
      // works.
      if (flock(file.get(), LOCK_EX) != 0 && (errno == EINTR || errno == ESTALE)) continue;
      // The writer that we waited for has unlinked the file that it held.
      struct stat named {};
      if (lstat(path_.c_str(), &named) == 0 && named.st_ino == opened.st_ino) {
        held_.emplace(std::move(file));
      }
    }
    return absl::OkStatus();
  }

 private:
  fs::path path_;
  std::optional<FileDescriptor> held_;
};

// Goes by names alone, since a file that was being written may hold any part of its first bytes.
absl::Status RemoveStaging(const fs::path& staging) {
  const fs::file_status status = EntryStatus(staging);
  if (!fs::exists(status)) return absl::OkStatus();
  if (!fs::is_directory(status)) return InTheWay(staging);
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListPlanNames(staging));
  for (const std::string& name : names) RETURN_IF_ERROR(Remove(staging / name));
  return Remove(staging);
}

absl::Status WriteWithinLimit(const fs::path& path, absl::string_view bytes) {
  if (std::ssize(bytes) <= kMaxFileBytes) return WriteFile(path, bytes);
  return BadInput(path.filename().string(), " would take ", BytesText(std::ssize(bytes)),
                  ", past protobuf's limit of 2 GiB; save the program without call stacks, or "
                  "plan for fewer blocks");
}

absl::Status WriteFiles(Plan& plan, const fs::path& staging) {
  std::vector<ProgramFile> files;
  absl::Status status;
  ForEachProgram(plan, [&](const std::string& stem, const Program& program) {
    if (!status.ok()) return;
    const std::string bytes = SerializeProgram(program);
    files.push_back({ProgramFileName(stem, program), HashText(StableHash(bytes))});
    status = WriteWithinLimit(staging / files.back().name, bytes);
  });
  RETURN_IF_ERROR(status);
  plan.map.programs = std::move(files);
  plan.map.source_checksum = plan.source.empty() ? "" : HashText(StableHash(plan.source));
  if (!plan.source.empty()) RETURN_IF_ERROR(WriteWithinLimit(staging / kSourceFile, plan.source));
  RETURN_IF_ERROR(WriteFile(staging / kTableFile, BlockMapTable(plan.map)));
  return WriteWithinLimit(staging / kMapFile, BlockMapJson(plan.map));
}

// Makes `destination` a folder with the plan's files, in one rename.
absl::Status StageAndCommit(Approve approve, Plan& plan, const fs::path& staging,
                            const fs::path& destination) {
  RETURN_IF_ERROR(RemoveStaging(staging));
  if (mkdir(staging.c_str(), 0777) != 0) return FileError("create", staging, errno);
  absl::Status status = WriteFiles(plan, staging);
  if (status.ok()) status = approve();
  if (status.ok()) status = Rename(staging, destination);
  if (!status.ok()) RemoveStaging(staging).IgnoreError();
  return status;
}

absl::Status CheckReplaceable(const fs::path& path) {
  return !fs::exists(EntryStatus(path)) || IsOurs(path) ? absl::OkStatus() : InTheWay(path);
}

absl::Status RemoveStalePrograms(const fs::path& folder, const BlockMap& map) {
  Names current = {kMapFile, kTableFile};
  if (!map.source_checksum.empty()) current.insert(kSourceFile);
  for (const ProgramFile& file : map.programs) current.insert(file.name);
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListPlanNames(folder));
  for (const std::string& name : names) {
    if (!current.contains(name) && IsOurs(folder / name)) RETURN_IF_ERROR(Remove(folder / name));
  }
  return absl::OkStatus();
}

// Moves the committed files up. It may be cut short anywhere, and then run again.
absl::Status MoveUp(const fs::path& folder) {
  const fs::path committed = folder / kCommittedFolder;
  ASSIGN_OR_RETURN(std::vector<std::string> names, ListPlanNames(committed));
  if (std::erase(names, kMapFile) > 0) names.emplace_back(kMapFile);
  for (const std::string& name : names) {
    RETURN_IF_ERROR(CheckReplaceable(folder / name));
    // ext4 flushes a file that is renamed over another. Only the map must never be missing.
    if (name != kMapFile) RETURN_IF_ERROR(Remove(folder / name));
    RETURN_IF_ERROR(Rename(committed / name, folder / name));
  }
  return Remove(committed);
}

absl::Status FinishInterruptedWrite(const fs::path& folder) {
  const fs::path committed = folder / kCommittedFolder;
  const fs::file_status status = EntryStatus(committed);
  if (!fs::exists(status)) return absl::OkStatus();
  if (!fs::is_directory(status)) return InTheWay(committed);
  // Without a map, the stale programs have gone already or a power cut has spoilt that plan.
  if (const absl::StatusOr<BlockMap> map = ReadBlockMap(committed / kMapFile); map.ok()) {
    RETURN_IF_ERROR(RemoveStalePrograms(folder, *map));
  }
  return MoveUp(folder);
}

bool HaveSameFiles(const fs::path& one, const fs::path& other,
                   const std::vector<std::string>& names) {
  return std::ranges::all_of(names, [&](const std::string& name) {
    const absl::StatusOr<std::string> bytes = ReadFile(one / name);
    return bytes.ok() && bytes == ReadFile(other / name);
  });
}

// The folder itself stays: it may be a mount point or someone's working directory, or hold logs.
absl::Status WriteInside(Approve approve, Plan& plan, const fs::path& folder) {
  WriterLock lock(folder / kLockFile);
  RETURN_IF_ERROR(lock.Take());
  RETURN_IF_ERROR(FinishInterruptedWrite(folder));
  std::vector<std::string> names = {kMapFile, kTableFile};
  if (!plan.source.empty()) names.emplace_back(kSourceFile);
  ForEachProgram(plan, [&](const std::string& stem, const Program& program) {
    names.push_back(ProgramFileName(stem, program));
  });
  for (const std::string& name : names) RETURN_IF_ERROR(CheckReplaceable(folder / name));
  std::optional<PlanLock> old_plan;
  bool is_there_already = false;
  const auto approve_unless_in_use = [&]() -> absl::Status {
    RETURN_IF_ERROR(approve());
    if (std::optional<PlanLock> unused = PlanLock::ForWriter(folder)) {
      old_plan.emplace(*std::move(unused));
      return absl::OkStatus();
    }
    // Each machine of a job may transpile into a shared folder while others have started.
    is_there_already = HaveSameFiles(folder / kStagingFolder, folder, names);
    return BadInput("a job is running on the plan in ", Quote(folder.string()),
                    "; wait for it, or write the new plan to another folder");
  };
  absl::Status status = StageAndCommit(approve_unless_in_use, plan, folder / kStagingFolder,
                                       folder / kCommittedFolder);
  if (!status.ok()) return is_there_already ? absl::OkStatus() : status;
  old_plan.reset();
  status = RemoveStalePrograms(folder, plan.map);
  if (status.ok()) status = MoveUp(folder);
  return InContext(absl::StrCat("the new plan is whole, but part of it is still in ",
                                Quote((folder / kCommittedFolder).string())),
                   status);
}

// Does nothing if the folder has appeared meanwhile. Returns whether it wrote the plan.
absl::StatusOr<bool> WriteBeside(Approve approve, Plan& plan, const fs::path& folder) {
  // The same for each attempt, so that the next one clears up after one that was killed.
  const std::string tag = "-" + HashText(StableHash(folder.filename().string()));
  WriterLock lock(folder.parent_path() / (kLockFile + tag));
  RETURN_IF_ERROR(lock.Take());
  if (fs::exists(EntryStatus(folder))) return false;
  const absl::Status status =
      StageAndCommit(approve, plan, folder.parent_path() / (kStagingFolder + tag), folder);
  if (status.ok() || fs::exists(EntryStatus(folder))) return status.ok();
  return status;
}

absl::StatusOr<bool> WriteNewFolder(Approve approve, Plan& plan, const fs::path& folder) {
  std::error_code error;
  fs::path target = fs::absolute(folder, error);
  if (!error) target = fs::weakly_canonical(target, error);
  if (error) return FileError("create", folder, error.value());
  if (!target.has_filename()) target = target.parent_path();
  RETURN_IF_ERROR(CheckCanWriteFolder(folder));
  NewFolders parents;
  RETURN_IF_ERROR(parents.Create(target.parent_path()));
  return WriteBeside(approve, plan, target);
}

}  // namespace

absl::Status WritePlan(Plan& plan, const fs::path& folder) {
  return WritePlanIf([] { return absl::OkStatus(); }, plan, folder);
}

absl::StatusOr<PlanLock> WritePlanForJob(Plan& plan, const fs::path& folder) {
  RETURN_IF_ERROR(WritePlan(plan, folder));
  PlanLock lock = PlanLock::ForJob(folder);
  ASSIGN_OR_RETURN(const BlockMap locked, ReadBlockMap(folder));
  if (locked.programs == plan.map.programs) return lock;
  return absl::AbortedError(absl::StrCat("another plan was written to ", Quote(folder.string()),
                                         " while the job was starting; start it again"));
}

absl::Status WritePlanIf(Approve approve, Plan& plan, const fs::path& folder) {
  if (folder.empty()) return BadInput("the plan's folder has an empty name; write . for this one");
  if (!fs::exists(EntryStatus(folder))) {
    ASSIGN_OR_RETURN(const bool written, WriteNewFolder(approve, plan, folder));
    if (written) return absl::OkStatus();
  }
  std::error_code absent;
  if (!fs::is_directory(folder, absent)) {
    return BadInput(Quote(folder.string()), " is not a folder; write the plan somewhere else");
  }
  return WriteInside(approve, plan, folder);
}

}  // namespace blockmap

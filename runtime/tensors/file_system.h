// Every change to the disk that must survive a crash goes through this, so that a test can fail it.
#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace blockmap {

class WritableFile {
 public:
  virtual ~WritableFile() = default;
  virtual absl::Status Write(std::span<const std::byte> bytes) = 0;
  // With `sync`, the bytes then survive a crash. The file's name does so after SyncFolder.
  virtual absl::Status Close(bool sync) = 0;
};

class FileSystem {
 public:
  using Path = std::filesystem::path;

  static FileSystem& Real();
  virtual ~FileSystem() = default;

  // With its parents, unless it is there. It also makes a network file system look the name up
  // anew.
  virtual absl::Status CreateFolder(const Path& path) = 0;
  virtual absl::StatusOr<std::unique_ptr<WritableFile>> Create(const Path& path) = 0;
  virtual absl::Status SyncFolder(const Path& path) = 0;
  virtual absl::Status Rename(const Path& from, const Path& to) = 0;
  // A hard link. It is no fault if `to` is there, and kUnimplemented if the disk has no such links.
  virtual absl::Status Link(const Path& from, const Path& to) = 0;
  // With all that it holds, if it is there.
  virtual absl::Status Remove(const Path& path) = 0;
};

absl::Status WriteText(FileSystem& disk, const std::filesystem::path& path, absl::string_view text,
                       bool sync);

// A folder that is not there has none.
absl::StatusOr<std::vector<std::string>> NamesIn(const std::filesystem::path& folder);

// Those that CreateFolder would make, innermost first, and how to take them back.
std::vector<std::filesystem::path> MissingFolders(const std::filesystem::path& folder);
void RemoveEmptyFolders(std::span<const std::filesystem::path> folders);

// What is written beside a file or folder has its name, this and the writer's process id.
inline constexpr const char* kPartialInfix = ".partial-";

// Lets `write` make a file or a folder beside `path`, and moves that into place if all went well.
// Where nothing can be renamed, as on an object store, the move is a copy.
absl::Status WriteWhole(const std::filesystem::path& path,
                        absl::FunctionRef<absl::Status(const std::filesystem::path&)> write);

}  // namespace blockmap

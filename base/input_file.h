// A file, pipe or terminal that is read once, from its start.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "base/files.h"

namespace blockmap {

// Refuses a long file by its first bytes, so that the rest need not be read.
using StartCheck = absl::Status (*)(absl::string_view start);

class InputFile {
 public:
  static constexpr int64_t kPieceBytes = 256 << 10;

  // A named pipe fails its first read unless a writer opens it within `writer_timeout`. Once one
  // has, it may take any time.
  static absl::StatusOr<InputFile> Open(const std::filesystem::path& path,
                                        absl::Duration writer_timeout = absl::Seconds(5));

  const std::filesystem::path& path() const { return path_; }
  // False for what may never end: a pipe, a terminal, a device or a file of /proc.
  bool has_size() const { return size_ > 0; }

  // Appends the next `count` bytes, or fewer at the end.
  absl::Status Append(int64_t count, std::string& bytes);
  // The first piece. Refuses a device that has as much to give, such as /dev/zero.
  absl::StatusOr<std::string> ReadStart();
  // `start`, which ReadStart gave, and all that follows it, up to kMaxFileBytes. The check is
  // only for a start that is a whole piece.
  absl::StatusOr<std::string> ReadRest(std::string start, StartCheck check = nullptr);

 private:
  InputFile(std::filesystem::path path, FileDescriptor file)
      : path_(std::move(path)), file_(std::move(file)) {}
  absl::StatusOr<int64_t> ReadSome(char* bytes, int64_t count);

  std::filesystem::path path_;
  FileDescriptor file_;
  int64_t size_ = 0;
  bool is_device_ = false;
  bool awaits_writer_ = false;
  absl::Duration writer_timeout_;
};

// As ReadFile, but a file of more than one piece must first pass `check`.
absl::StatusOr<std::string> ReadFileIf(StartCheck check, const std::filesystem::path& path);

}  // namespace blockmap

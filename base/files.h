// Whole-file reads and writes whose errors name the file.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace blockmap {

// Protobuf's limit for one message, and ours for any file that is read whole.
inline constexpr int64_t kMaxFileBytes = (int64_t{1} << 31) - 1;

// Reads a file or a pipe. One of 2 GiB or more is refused, a regular file without being read.
absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path);

// The first `max_bytes` of a file, or all of a shorter one.
absl::StatusOr<std::string> ReadFileStart(const std::filesystem::path& path, int64_t max_bytes);

absl::Status WriteFile(const std::filesystem::path& path, absl::string_view bytes);

// "cannot <verb> '<path>': <reason>", for an errno value. A path that cannot be right is bad input;
// a full or failing disk is not.
absl::Status FileError(absl::string_view verb, const std::filesystem::path& path, int error);

// Owns a file descriptor.
class FileDescriptor {
 public:
  explicit FileDescriptor(int descriptor) : descriptor_(descriptor) {}
  FileDescriptor(FileDescriptor&& other) noexcept : descriptor_(other.Release()) {}
  FileDescriptor& operator=(FileDescriptor&&) = delete;
  ~FileDescriptor();

  int get() const { return descriptor_; }
  int Release() { return std::exchange(descriptor_, -1); }

 private:
  int descriptor_;
};

}  // namespace blockmap

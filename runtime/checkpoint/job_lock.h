// Keeps a second job out of a folder.
#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "base/files.h"

namespace blockmap {

// The lock is held until the result is closed. Gives `if_taken` if another job has it. Its holder
// alone may remove the file. Where the file system has no flock, it keeps out this host's jobs.
absl::StatusOr<FileDescriptor> LockForJob(const std::filesystem::path& lock_file,
                                          const absl::Status& if_taken);

}  // namespace blockmap

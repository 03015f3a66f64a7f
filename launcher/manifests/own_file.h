#pragma once

#include <filesystem>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace blockmap::launcher {

// In the head of every script and manifest. A user who takes it out has made the file their own.
inline constexpr const char* kOwnFileMark = "Written by blockmap launch";

// Refuses a file that is there and lacks the mark.
absl::Status CheckIsOursToWrite(const std::filesystem::path& path);

// The file has no more than those permissions from its start.
absl::Status WriteOwnFile(const std::filesystem::path& path, absl::string_view text,
                          std::filesystem::perms permissions);

}  // namespace blockmap::launcher

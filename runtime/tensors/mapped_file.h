// Files that are read in place.
#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace blockmap {

struct MappedFile {
  std::shared_ptr<const void> memory;  // Keeps the bytes.
  std::span<const std::byte> bytes;
};

// `wanted` completes "give ...", for a path that is not a plain file.
absl::StatusOr<MappedFile> MapFile(const std::filesystem::path& path, absl::string_view wanted);

// Copies a part of what MapFile gave, and leaves none of its pages resident.
void CopyAndForget(std::span<const std::byte> mapped, std::byte* out);

// For memory that is read at random, and before its first use. A file gets such pages only where
// its file system has them.
void AskForHugePages(std::span<const std::byte> memory);

}  // namespace blockmap

#pragma once

#include <filesystem>

namespace blockmap {

// False also if it cannot be looked at, which the call that then uses the path reports.
inline bool Exists(const std::filesystem::path& path) {
  std::error_code absent;
  return std::filesystem::exists(path, absent);
}

}  // namespace blockmap

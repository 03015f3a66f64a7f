// Reads the files in /proc and /sys that list figures by name.
#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>

namespace blockmap {

// Absent if the file cannot be opened, or lacks the word.
inline std::optional<int64_t> NumberAfter(const char* label, const std::filesystem::path& path) {
  std::ifstream file(path);
  for (std::string word; file >> word;) {
    if (int64_t number = 0; word == label && file >> number) return number;
  }
  return std::nullopt;
}

}  // namespace blockmap

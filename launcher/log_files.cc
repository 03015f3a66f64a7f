#include "launcher/log_files.h"

#include <algorithm>
#include <fstream>

#include "absl/strings/match.h"

namespace blockmap::launcher {

std::vector<std::string> LineFollower::NewLines() {
  std::ifstream file(path_);
  file.seekg(offset_);
  std::vector<std::string> lines;
  for (std::string line; std::getline(file, line) && !file.eof();) {
    offset_ += std::ssize(line) + 1;
    lines.push_back(line);
  }
  return lines;
}

bool IsBlockMapLine(absl::string_view line) { return absl::StrContains(line, "block map: {"); }

std::vector<std::string> LastLines(const std::filesystem::path& log, int count) {
  constexpr int64_t kMostBytes = 64 << 10;
  std::ifstream file(log, std::ios::ate);
  const int64_t start = std::max<int64_t>(static_cast<int64_t>(file.tellg()) - kMostBytes, 0);
  file.seekg(start);
  std::string line;
  if (start > 0) std::getline(file, line);  // It lacks its beginning.
  std::vector<std::string> lines;
  while (std::getline(file, line)) {
    if (!line.empty() && !IsBlockMapLine(line)) lines.push_back(line);
  }
  if (std::ssize(lines) > count) lines.erase(lines.begin(), lines.end() - count);
  return lines;
}

}  // namespace blockmap::launcher

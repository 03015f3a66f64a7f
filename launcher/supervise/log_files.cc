#include "launcher/supervise/log_files.h"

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

LogEcho::LogEcho(std::filesystem::path log) : log_(std::move(log)), offset_(LogSize(log_)) {}

void LogEcho::CopyNewsTo(std::ostream& out) {
  const int64_t size = LogSize(log_);
  if (size < offset_) offset_ = 0;  // It was emptied, as by logrotate.
  std::ifstream file(log_);
  file.seekg(offset_);
  for (std::string piece; offset_ < size && std::getline(file, piece);) {
    if (!file.eof()) piece += '\n';
    offset_ += std::ssize(piece);
    is_within_map_ = is_within_map_ || IsBlockMapLine(piece);
    if (!is_within_map_) out << piece;
    if (piece.back() == '\n') is_within_map_ = false;
  }
  out.flush();
}

int64_t LogSize(const std::filesystem::path& log) {
  std::error_code absent;
  const auto size = static_cast<int64_t>(std::filesystem::file_size(log, absent));
  return absent ? 0 : size;
}

std::vector<std::string> LastLines(const std::filesystem::path& log, int count, int64_t skipped) {
  constexpr int64_t kMaxBytes = 64 << 10;
  const int64_t size = LogSize(log);
  if (size < skipped) skipped = 0;
  const int64_t start = std::max(size - kMaxBytes, skipped);
  std::ifstream file(log);
  file.seekg(start);
  std::string line;
  if (start > skipped) std::getline(file, line);  // It lacks its beginning.
  std::vector<std::string> lines;
  while (std::getline(file, line)) {
    if (!line.empty() && !IsBlockMapLine(line)) lines.push_back(line);
  }
  if (std::ssize(lines) > count) lines.erase(lines.begin(), lines.end() - count);
  return lines;
}

}  // namespace blockmap::launcher

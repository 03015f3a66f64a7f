#include "launcher/supervise/log_files.h"

#include <algorithm>
#include <fstream>
#include <limits>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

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

void WarningEcho::Follow(const std::filesystem::path& log) {
  logs_.emplace_back(log, LogSize(log));
}

void WarningEcho::CopyNewsTo(std::ostream& out) {
  for (LineFollower& log : logs_) {
    for (const std::string& line : log.NewLines()) {
      if (absl::StrContains(line, ": warning: ") && !IsBlockMapLine(line)) out << line + "\n";
    }
  }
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

std::string FailedProcess(const std::filesystem::path& log, int64_t skipped) {
  // The first such line counts, since the rest may be a trainer's own words.
  for (const std::string& line : LastLines(log, std::numeric_limits<int>::max(), skipped)) {
    const std::vector<absl::string_view> words = absl::StrSplit(line, absl::MaxSplits(' ', 4));
    if (words.size() < 4 || words[0] != "blockmap:") continue;
    if (words[1] == "trainer" && words[3] == "failed:") return absl::StrCat("trainer ", words[2]);
    if (absl::string_view index = words[2];
        words[1] == "pserver" && absl::ConsumeSuffix(&index, ":")) {
      return absl::StrCat("pserver ", index);
    }
  }
  return "";
}

bool TellsOfFailure(const std::filesystem::path& log, int64_t skipped, const std::string& process) {
  const std::string words = process + (process.starts_with("trainer") ? " failed:" : ":");
  return std::ranges::any_of(
      LastLines(log, std::numeric_limits<int>::max(), skipped),
      [&](const std::string& line) { return absl::StrContains(line, words); });
}

}  // namespace blockmap::launcher

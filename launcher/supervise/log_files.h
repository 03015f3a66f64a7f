// Reads files that other processes are writing.
#pragma once

#include <cstdint>
#include <filesystem>
#include <ostream>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/string_view.h"

namespace blockmap::launcher {

class LineFollower {
 public:
  explicit LineFollower(std::filesystem::path path) : path_(std::move(path)) {}

  // The lines that were completed since the last call. None while the file does not exist.
  std::vector<std::string> NewLines();

 private:
  std::filesystem::path path_;
  int64_t offset_ = 0;
};

// It may be megabytes long, and is the same in every log of a job.
bool IsBlockMapLine(absl::string_view line);

// Passes on what is added to a log from now on, less its block map line. It does not wait for the
// end of a line, so a progress bar moves.
class LogEcho {
 public:
  explicit LogEcho(std::filesystem::path log);
  void CopyNewsTo(std::ostream& out);

 private:
  std::filesystem::path log_;
  int64_t offset_;
  bool is_within_map_ = false;
};

// 0 if there is none yet.
int64_t LogSize(const std::filesystem::path& log);

// Up to `count` lines from the end of a log, less its block map line and its first `skipped` bytes.
std::vector<std::string> LastLines(const std::filesystem::path& log, int count,
                                   int64_t skipped = 0);

}  // namespace blockmap::launcher

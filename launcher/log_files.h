// Reads files that other processes are writing.
#pragma once

#include <cstdint>
#include <filesystem>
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

// Up to `count` lines from the end of a log, less its block map line.
std::vector<std::string> LastLines(const std::filesystem::path& log, int count);

}  // namespace blockmap::launcher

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
  explicit LineFollower(std::filesystem::path path, int64_t skipped = 0)
      : path_(std::move(path)), offset_(skipped) {}

  // The lines that were completed since the last call. None while the file does not exist.
  std::vector<std::string> NewLines();

 private:
  std::filesystem::path path_;
  int64_t offset_;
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

// Passes on the warnings that are added to our processes' logs from now on.
class WarningEcho {
 public:
  void Follow(const std::filesystem::path& log);
  void CopyNewsTo(std::ostream& out);

 private:
  std::vector<LineFollower> logs_;
};

// 0 if there is none yet.
int64_t LogSize(const std::filesystem::path& log);

// Up to `count` lines from the end of a log, less its block map line and its first `skipped` bytes.
std::vector<std::string> LastLines(const std::filesystem::path& log, int count,
                                   int64_t skipped = 0);

// "trainer 1" or "pserver 0", if a pserver's log says that this one's failure ended the job. Else
// empty.
std::string FailedProcess(const std::filesystem::path& log, int64_t skipped);

// Whether a log repeats such a process's failure, as that of its victim does.
bool TellsOfFailure(const std::filesystem::path& log, int64_t skipped, const std::string& process);

}  // namespace blockmap::launcher

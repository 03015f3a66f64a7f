// Finds the block map lines of a log that arrives piece by piece.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <utility>

#include "absl/strings/string_view.h"
#include "transpiler/report/log_parse.h"

namespace blockmap {

// Holds one line at a time, and of a long line without a block map only the end. Joins the parts
// into which `srun --label` cuts a long line, as do Docker and Kubernetes in their own files.
class LogScanner {
 public:
  // `found` gets the number of the line, from 1, and what is on it.
  explicit LogScanner(std::function<void(int64_t, Sighting)> found) : found_(std::move(found)) {}

  void Feed(absl::string_view piece);
  void Finish();
  int64_t lines() const { return file_lines_; }  // Those that have ended.

 private:
  struct OpenLine {
    std::string text;
    bool holds_map = false;
    int64_t number = 0;

    void Append(absl::string_view part);
  };

  void OnFileLine(absl::string_view line);
  void OnPart(OpenLine& stream, absl::string_view part, bool last);
  void OnLine(int64_t number, absl::string_view line);

  std::function<void(int64_t, Sighting)> found_;
  int64_t file_lines_ = 0;
  OpenLine open_;
  std::array<OpenLine, 2> streams_;  // A container's standard output and standard error.
  std::map<int, OpenLine> tasks_;    // Those of srun that are within a line.
};

}  // namespace blockmap

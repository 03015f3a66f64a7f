// Reads what a trial leaves in its folder.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace blockmap::tuner {

// Follows a log of any origin: a line also ends at a carriage return, as a progress bar's does, and
// need not end at all.
class LogReader {
 public:
  using OnLine = absl::FunctionRef<void(absl::string_view)>;

  explicit LogReader(std::filesystem::path log) : log_(std::move(log)) {}

  // The lines that were completed since the last call, less the block map's and very long ones.
  void ReadNews(OnLine on_line);
  // Once the writer has ended: also a last line without an end.
  void ReadRest(OnLine on_line);

 private:
  void EndLine(OnLine on_line);

  std::filesystem::path log_;
  int64_t offset_ = 0;
  std::string line_;
};

struct TrialEnd {
  int exit_status = 0;
  std::string cause;
  std::vector<std::string> log_end;  // Of the process at fault.
  bool passed_the_cap = false;       // That of --max-memory.
  bool lacked_memory = false;        // Or else a process said so.
  // Of the hungriest process, resident or as its log reports for a GPU.
  int64_t peak_bytes = 0;
  bool peak_is_pservers = false;  // If a process said that it lacked memory, that one counts.
};

// From job.json and the processes' logs. Fails if `launch` did not live to record the job's end.
absl::StatusOr<TrialEnd> ReadTrialEnd(const std::filesystem::path& log_folder);

}  // namespace blockmap::tuner

#include "launcher/tuner/trial_logs.h"

#include <algorithm>
#include <array>
#include <fstream>
#include <optional>

#include "absl/strings/match.h"
#include "base/status.h"
#include "launcher/launch/job_record.h"
#include "launcher/supervise/log_files.h"
#include "launcher/tuner/metric.h"

namespace blockmap::tuner {
namespace {

constexpr size_t kMaxLineBytes = 1 << 20;
constexpr double kMaxPeakBytes = 0x1p50;

// As Paddle, PyTorch and CUDA, blockmap, Python and C++ put it.
bool SaysOutOfMemory(absl::string_view line) {
  return std::ranges::any_of(
      std::array{"Out of memory error on", "out of memory", "MemoryError", "std::bad_alloc"},
      [&](const char* words) { return absl::StrContains(line, words); });
}

void NotePeak(int64_t bytes, bool is_pserver, TrialEnd& end) {
  if (bytes <= end.peak_bytes) return;
  end.peak_bytes = bytes;
  end.peak_is_pservers = is_pserver;
}

void ReadProcessLogs(const std::filesystem::path& log_folder, TrialEnd& end) {
  std::optional<bool> pserver_lacked_memory;
  std::error_code unreadable;
  for (const auto& entry : std::filesystem::directory_iterator(log_folder, unreadable)) {
    const std::string name = entry.path().filename();
    const bool is_pserver = name.starts_with("serverlog.");
    if (!is_pserver && !name.starts_with("workerlog.")) continue;
    LogReader(entry.path()).ReadRest([&](absl::string_view line) {
      if (const std::optional<double> megabytes = ReservedMegabytes(line)) {
        const double bytes = std::clamp<double>(*megabytes * kMegabyte, 0, kMaxPeakBytes);
        NotePeak(static_cast<int64_t>(bytes), is_pserver, end);
      }
      // A trainer's word counts first, since it rules out fewer settings.
      if (SaysOutOfMemory(line)) {
        pserver_lacked_memory = is_pserver && pserver_lacked_memory.value_or(true);
      }
    });
  }
  end.lacked_memory = end.passed_the_cap || pserver_lacked_memory.has_value();
  if (end.exit_status != 0 && pserver_lacked_memory) {
    end.peak_is_pservers = *pserver_lacked_memory;
  }
}

}  // namespace

void LogReader::ReadNews(OnLine on_line) {
  std::error_code absent;
  const auto size = static_cast<int64_t>(std::filesystem::file_size(log_, absent));
  if (absent || size == offset_) return;
  if (size < offset_) {  // It was begun anew.
    offset_ = 0;
    line_.clear();
  }
  std::ifstream file(log_);
  file.seekg(offset_);
  for (std::istreambuf_iterator<char> letter(file), end; offset_ < size && letter != end;
       ++letter, ++offset_) {
    if (*letter == '\n' || *letter == '\r') {
      EndLine(on_line);
    } else if (line_.size() < kMaxLineBytes) {
      line_ += *letter;
    }
  }
}

void LogReader::ReadRest(OnLine on_line) {
  ReadNews(on_line);
  EndLine(on_line);
}

void LogReader::EndLine(OnLine on_line) {
  if (line_.size() < kMaxLineBytes && !launcher::IsBlockMapLine(line_)) on_line(line_);
  line_.clear();
}

absl::StatusOr<TrialEnd> ReadTrialEnd(const std::filesystem::path& log_folder) {
  ASSIGN_OR_RETURN(const launcher::JobRecord job,
                   launcher::ReadJobRecord(launcher::JobRecordPath(log_folder)));
  if (!job.end) return absl::AbortedError("job.json lacks the job's end");
  TrialEnd end = {.exit_status = job.end->exit_status,
                  .cause = job.end->cause,
                  .log_end = job.end->log_end,
                  .passed_the_cap = job.end->is_out_of_memory};
  for (const auto& [process, bytes] : job.end->peak_bytes) {
    NotePeak(bytes, process.starts_with("pserver"), end);
  }
  ReadProcessLogs(log_folder, end);
  return end;
}

}  // namespace blockmap::tuner

#include "transpiler/report/log_folder.h"

#include <algorithm>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "base/text.h"

namespace blockmap {
namespace {

namespace fs = std::filesystem;

constexpr int kMaxDepth = 4;  // torchrun's are in RUN/attempt_0/RANK.
constexpr int64_t kMaxEntries = 1'000'000;

// As `launch` and Paddle's launcher name them.
bool IsOfAProcess(const fs::path& file) {
  return file.stem() == "serverlog" || file.stem() == "workerlog";
}

// A pserver that was added for a resize logs no map unless the resize succeeds.
bool MustHaveLoggedAMap(const fs::path& file, const LogComparison& logs) {
  int64_t index = 0;
  const bool was_added =
      file.stem() == "serverlog" &&
      absl::SimpleAtoi(absl::StripPrefix(file.extension().string(), "."), &index) &&
      logs.StartedWithout(index);
  return IsOfAProcess(file) && !was_added;
}

bool IsNamedLikeALog(const fs::path& file) {
  return absl::StrContains(file.filename().string(), "log") || file.stem() == "stderr" ||
         file.extension() == ".out" || file.extension() == ".err" || file.extension() == ".txt";
}

// Shorter paths come first, so that workerlog.2 precedes workerlog.10.
absl::StatusOr<std::vector<fs::path>> LogsIn(const fs::path& folder) {
  std::vector<fs::path> own;
  std::vector<fs::path> others;
  std::error_code error;
  int64_t entries = 0;
  fs::recursive_directory_iterator entry(folder, error);
  for (; !error && entry != fs::end(entry); entry.increment(error)) {
    if (++entries > kMaxEntries) {
      return BadInput(Quote(folder.string()), " has over a million files; name the logs");
    }
    if (entry.depth() == kMaxDepth) entry.disable_recursion_pending();
    std::error_code unknown;
    if (!entry->is_regular_file(unknown) || !IsNamedLikeALog(*entry)) continue;
    (entry.depth() == 0 && IsOfAProcess(*entry) ? own : others).push_back(*entry);
  }
  if (error) return BadInput("cannot read all of ", Quote(folder.string()), ": ", error.message());
  // Below a launched job's own logs lie those of its earlier runs.
  std::vector<fs::path>& logs = own.empty() ? others : own;
  std::ranges::sort(logs, {},
                    [](const fs::path& log) { return std::pair(log.native().size(), log); });
  return std::move(logs);
}

}  // namespace

bool HoldsLogs(const Input& input) {
  std::error_code unknown;
  return input.kind() == Input::kLog ||
         (input.kind() == Input::kFolder && !fs::exists(input.path() / "block_map.json", unknown));
}

absl::Status AddLogs(Input& input, LogComparison& logs) {
  if (input.kind() == Input::kLog) return logs.AddLog(input);
  ASSIGN_OR_RETURN(const std::vector<fs::path> files, LogsIn(input.path()));
  if (files.empty()) {
    return BadInput(Quote(input.path().string()), " has no block_map.json, and no logs");
  }
  for (const fs::path& file : files) {
    ASSIGN_OR_RETURN(Input log, Input::Open(file));
    if (log.kind() != Input::kLog) continue;
    RETURN_IF_ERROR(logs.AddLog(log, MustHaveLoggedAMap(file, logs)));
  }
  return absl::OkStatus();
}

}  // namespace blockmap

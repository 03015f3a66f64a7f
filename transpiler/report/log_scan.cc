#include "transpiler/report/log_scan.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "base/json_reader.h"

namespace blockmap {
namespace {

constexpr size_t kMaxIdleScanBytes = 1 << 20;
constexpr size_t kKeptBytes = 256;  // Enough for a role and half of our first words.
constexpr size_t kMaxLineBytes = size_t{1} << 30;
constexpr size_t kMaxTimeBytes = 40;
constexpr size_t kMaxLabelBytes = 8;
constexpr size_t kSrunPartBytes = 1024;
constexpr int64_t kMaxDockerValues = 10'000;  // An entry has three, and the container's labels.

}  // namespace

void LogScanner::OpenLine::Append(absl::string_view part) {
  if (text.size() < kMaxLineBytes) text.append(part.data(), part.size());
  if (holds_map || text.size() <= kMaxIdleScanBytes) return;
  holds_map = MayHoldBlockMap(text);
  if (!holds_map) text.erase(0, text.size() - kKeptBytes);
}

void LogScanner::Feed(absl::string_view piece) {
  for (size_t end = 0; (end = piece.find('\n')) != absl::string_view::npos;) {
    if (open_.text.empty()) {
      OnFileLine(piece.substr(0, end));
    } else {
      open_.Append(piece.substr(0, end));
      OnFileLine(std::exchange(open_, {}).text);
    }
    piece.remove_prefix(end + 1);
  }
  open_.Append(piece);
}

void LogScanner::Finish() {
  if (!open_.text.empty()) OnFileLine(std::exchange(open_, {}).text);
  for (OpenLine& stream : streams_) OnPart(stream, "", /*last=*/true);
  for (auto& task : tasks_) OnPart(task.second, "", /*last=*/true);
}

void LogScanner::OnFileLine(absl::string_view line) {
  ++file_lines_;
  // Docker: {"log":"text\n","stream":"stderr","time":"..."}, and only the last part has the \n.
  if (absl::StartsWith(line, R"({"log":")")) {
    JsonDocument document = ReadJson(line, {.max_values = kMaxDockerValues});
    nlohmann::ordered_json& entry = document.root;
    if (!document.fault && entry["log"].is_string()) {
      const bool is_stderr = entry["stream"] == "stderr";
      absl::string_view part = entry["log"].get_ref<const std::string&>();
      const bool last = absl::ConsumeSuffix(&part, "\n");
      return OnPart(streams_[is_stderr ? 1 : 0], part, last);
    }
  }
  // Kubernetes: "<time> stderr P text", with F for P in the last part.
  const size_t space = line.substr(0, kMaxTimeBytes).find(' ');
  if (space != absl::string_view::npos && absl::ascii_isdigit(line[0])) {
    absl::string_view part = line.substr(space);
    const bool is_stderr = absl::ConsumePrefix(&part, " stderr ");
    if (is_stderr || absl::ConsumePrefix(&part, " stdout ")) {
      const bool last = absl::ConsumePrefix(&part, "F ");
      if (last || absl::ConsumePrefix(&part, "P "))
        return OnPart(streams_[is_stderr ? 1 : 0], part, last);
    }
  }
  // `srun --label`: "12: text", and a full part is followed by another of the same task.
  const size_t digits = line.find_first_not_of(' ');
  const size_t colon = line.substr(0, kMaxLabelBytes).find(": ");
  int task = 0;
  if (colon != absl::string_view::npos && colon > digits && absl::ascii_isdigit(line[digits]) &&
      absl::SimpleAtoi(line.substr(0, colon), &task)) {
    const absl::string_view part = line.substr(colon + 2);
    const bool last = part.size() != kSrunPartBytes;
    OnPart(tasks_[task], part, last);
    if (last) tasks_.erase(task);
    return;
  }
  OnLine(file_lines_, line);
}

void LogScanner::OnPart(OpenLine& stream, absl::string_view part, bool last) {
  if (stream.text.empty()) stream.number = file_lines_;
  stream.Append(part);
  if (!last) return;
  OnLine(stream.number, stream.text);
  stream = {};
}

void LogScanner::OnLine(int64_t number, absl::string_view line) {
  const auto found = [&](Sighting sighting) { found_(number, std::move(sighting)); };
  if (!FindBlockMaps(line, found) && number == 1 && EndsLikeBlockMap(line)) {
    found({.cut = "at its beginning"});
  }
}

}  // namespace blockmap

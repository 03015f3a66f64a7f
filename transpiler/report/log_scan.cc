#include "transpiler/report/log_scan.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "base/json_reader.h"

namespace blockmap {
namespace {

constexpr size_t kMaxIdleScanBytes = 1 << 20;
constexpr size_t kKeptBytes = 256;  // Enough for a role and half of our first words.
constexpr size_t kMaxLineBytes = size_t{1} << 30;
constexpr size_t kMaxTimeBytes = 40;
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
  for (const bool is_stderr : {false, true}) OnPart(is_stderr, "", /*last=*/true);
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
      return OnPart(is_stderr, part, last);
    }
  }
  // Kubernetes: "<time> stderr P text", with F for P in the last part.
  const size_t space = line.substr(0, kMaxTimeBytes).find(' ');
  if (space != absl::string_view::npos && absl::ascii_isdigit(line[0])) {
    absl::string_view part = line.substr(space);
    const bool is_stderr = absl::ConsumePrefix(&part, " stderr ");
    if (is_stderr || absl::ConsumePrefix(&part, " stdout ")) {
      const bool last = absl::ConsumePrefix(&part, "F ");
      if (last || absl::ConsumePrefix(&part, "P ")) return OnPart(is_stderr, part, last);
    }
  }
  OnLine(file_lines_, line);
}

void LogScanner::OnPart(bool is_stderr, absl::string_view part, bool last) {
  OpenLine& stream = streams_[is_stderr ? 1 : 0];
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

#include "tests/support/job_metrics.h"

#include "absl/strings/str_split.h"
#include "base/files.h"

namespace blockmap::test {

std::vector<nlohmann::json> ReadEvents(const std::filesystem::path& run, const std::string& process,
                                       const std::string& event) {
  std::vector<nlohmann::json> events;
  const std::string text = ReadFile(run / "metrics" / (process + ".jsonl")).value_or("");
  for (const absl::string_view line : absl::StrSplit(text, '\n', absl::SkipEmpty())) {
    const nlohmann::json object = nlohmann::json::parse(line);
    if (object.at("event") == event) events.push_back(object);
  }
  return events;
}

}  // namespace blockmap::test

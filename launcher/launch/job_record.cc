#include "launcher/launch/job_record.h"

#include <nlohmann/json.hpp>

#include "base/files.h"
#include "base/json_reader.h"
#include "base/status.h"
#include "base/text.h"
#include "runtime/tensors/file_system.h"

namespace blockmap::launcher {
namespace {

using Json = nlohmann::ordered_json;

constexpr const char* kFormat = "blockmap-job";
constexpr int kFormatVersion = 1;
constexpr int64_t kMaxValues = 1'000'000;  // A record has two for each process.

// Throws for a field that is missing or of the wrong type.
absl::StatusOr<JobRecord> FromJson(const Json& json) {
  if (json.at("format") != kFormat) return BadInput("it is not the record of a job");
  if (json.at("format_version").get<int>() > kFormatVersion) {
    return BadInput("a newer blockmap wrote it; upgrade this one");
  }
  JobRecord record = {json.at("pservers"), json.at("trainers")};
  if (!json.contains("exit_status")) return record;
  record.end = {.exit_status = json.at("exit_status"),
                .cause = json.at("cause"),
                .restarts = json.at("restarts"),
                .is_out_of_memory = json.at("out_of_memory"),
                .peak_bytes = json.at("peak_memory_bytes")};
  if (json.contains("last_log_line")) {
    record.end->log_end.push_back(json.at("last_log_line").get<std::string>());
  }
  return record;
}

}  // namespace

std::filesystem::path JobRecordPath(const std::filesystem::path& log_dir) {
  return log_dir / "job.json";
}

absl::Status WriteJobRecord(const JobRecord& record, const std::filesystem::path& path) {
  Json json = {{"format", kFormat},
               {"format_version", kFormatVersion},
               {"pservers", record.pservers},
               {"trainers", record.trainers}};
  if (record.end) {
    json["exit_status"] = record.end->exit_status;
    json["cause"] = record.end->cause;
    json["restarts"] = record.end->restarts;
    json["out_of_memory"] = record.end->is_out_of_memory;
    json["peak_memory_bytes"] = record.end->peak_bytes;
    if (!record.end->log_end.empty()) json["last_log_line"] = record.end->log_end.back();
  }
  const std::string text = json.dump(1, ' ', false, Json::error_handler_t::replace) + "\n";
  return WriteWhole(path, [&](const std::filesystem::path& part) { return WriteFile(part, text); });
}

absl::StatusOr<JobRecord> ReadJobRecord(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadFile(path));
  const JsonDocument document = ReadJson(text, {.max_values = kMaxValues});
  absl::StatusOr<JobRecord> record;
  try {
    record = document.fault ? BadInput("it is not the record of a job: ", document.fault->message)
                            : FromJson(document.root);
  } catch (const Json::exception& error) {
    record = BadInput("it is not the record of a job: ", error.what());
  }
  RETURN_IF_ERROR(InContext(Quote(path.string()), record.status()));
  return record;
}

}  // namespace blockmap::launcher

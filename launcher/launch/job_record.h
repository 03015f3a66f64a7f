// job.json, which docs/launch.md describes.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "launcher/supervise/job_end.h"

namespace blockmap::launcher {

struct JobRecord {
  std::vector<std::string> pservers;
  int trainers = 0;
  std::optional<JobEnd> end;  // Less its interruption, and of its log only the last line.
};

std::filesystem::path JobRecordPath(const std::filesystem::path& log_dir);

absl::Status WriteJobRecord(const JobRecord& record, const std::filesystem::path& path);
absl::StatusOr<JobRecord> ReadJobRecord(const std::filesystem::path& path);

}  // namespace blockmap::launcher

// The winner's folder: its plan, and the command that runs it.
#pragma once

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"
#include "launcher/tuner/config.h"
#include "launcher/tuner/runner.h"

namespace blockmap::tuner {

inline constexpr const char* kBestScript = "command.sh";

// Whether `folder` could be written and holds no running job, without making it. Hours of search
// should not end in a refusal.
absl::Status CheckBestFolder(const std::filesystem::path& folder);

// The lines of shell that would plan and run that setting as the winner.
std::string BestCommandText(const Config& config, Setting setting);

// Returns the winner's command, which logs to `config.best_folder`. Other files there stay.
absl::StatusOr<Words> WriteBestFolder(const Config& config, Setting winner, Runner& runner,
                                      const std::filesystem::path& scratch_log);

}  // namespace blockmap::tuner

// Transpiles every layout of a space before the first trial.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "launcher/tuner/config.h"
#include "launcher/tuner/runner.h"
#include "launcher/tuner/workspace.h"

namespace blockmap::tuner {

struct Plans {
  std::string model_fingerprint;  // Empty, like the folders, if the trainer sends its own plan.
  std::vector<std::filesystem::path> folders;  // By setting.
  std::vector<Forecast> forecasts;             // Likewise.
};

absl::StatusOr<Plans> MakePlans(const Config& config, const Workspace& workspace, Runner& runner);

}  // namespace blockmap::tuner

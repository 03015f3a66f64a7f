// Transpiles every layout of a space before the first trial.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "launcher/tuner/config.h"
#include "launcher/tuner/runner.h"

namespace blockmap::tuner {

struct Plans {
  std::string model_fingerprint;  // Empty, like the folders, if the trainer sends its own plan.
  std::vector<std::filesystem::path> folders;  // By setting.
  std::vector<Forecast> forecasts;             // Likewise.
};

// Writes them under `parent`, and what `transpile` says to `log`.
absl::StatusOr<Plans> MakePlans(const Config& config, const std::filesystem::path& parent,
                                const std::filesystem::path& log, Runner& runner);

// Their parent folder takes the place of `parent`.
absl::Status MovePlans(Plans& plans, const std::filesystem::path& parent);

}  // namespace blockmap::tuner

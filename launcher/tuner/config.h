// The file that `blockmap tune` is given. docs/tune.md lists its keys.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "launcher/tuner/problem.h"

namespace blockmap::tuner {

inline constexpr int kMaxConfigBytes = 64 << 10;

// What the trials, or the winner's run, are launched with.
struct Stage {
  std::vector<std::pair<std::string, std::string>> params;
  std::vector<std::string> launch_args;
};

struct Config {
  std::filesystem::path program;  // Empty, like `startup`, if the trainer sends its own plan.
  std::filesystem::path startup;
  std::vector<std::string> transpile_args;
  std::vector<std::string> command;
  int trainers = 1;
  Stage search_stage;
  Stage best_stage;

  Space space;
  Rules rules;
  std::string metric = "ips";
  std::filesystem::path metric_log = "serverlog.0";  // In a trial's folder.
  std::optional<int64_t> capacity_bytes;             // A trial that uses more is ended.

  double trial_seconds = 1800;
  std::optional<double> first_trial_seconds;
  std::optional<double> measure_seconds;
  bool runs_best = true;
  std::filesystem::path best_folder;  // Empty: the default.
};

// Reports all faults at once, a line each.
absl::StatusOr<Config> ParseConfig(absl::string_view text);

// "36 settings, for the highest ips in serverlog.0 below 192 MB".
std::string GoalText(const Config& config);

}  // namespace blockmap::tuner

// `blockmap tune`: checks a configuration, searches, and prepares the winner's run.
#pragma once

#include <filesystem>
#include <ostream>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace blockmap::tuner {

struct TuneOptions {
  std::filesystem::path executable;  // Of blockmap.
  std::filesystem::path config;
  std::filesystem::path out;  // Empty: beside the configuration.
  bool starts_over = false;
  bool retries_failed = false;
  bool is_dry_run = false;
};

// What is left for the caller, whose process it concerns.
struct TuneEnd {
  int interruption = 0;                   // A signal to die of.
  std::vector<std::string> best_command;  // To run, unless it is empty.
};

// Results go to `out`, and progress to standard error. Fails if no setting wins.
absl::StatusOr<TuneEnd> Tune(const TuneOptions& options, std::ostream& out);

}  // namespace blockmap::tuner

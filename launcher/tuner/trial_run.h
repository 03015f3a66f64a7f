// Launches one trial, watches its metric, and judges how it ended.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>

#include "absl/status/statusor.h"
#include "launcher/tuner/config.h"
#include "launcher/tuner/runner.h"
#include "launcher/tuner/search.h"

namespace blockmap::tuner {

struct TrialRequest {
  int id = 0;
  Candidate candidate;
  std::filesystem::path plan;
  std::filesystem::path folder;  // Emptied first.
  double max_seconds = 0;
  // Gets the latest value, if there is one yet.
  std::function<void(double seconds, std::optional<double> value)> show;
};

// A job that fails gives a trial that says so. This fails only for the tuner's own reasons.
absl::StatusOr<Trial> RunTrial(const Config& config, const TrialRequest& request, Runner& runner);

}  // namespace blockmap::tuner

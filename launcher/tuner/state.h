// The file from which a search resumes. docs/tune.md describes it.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "launcher/tuner/config.h"
#include "launcher/tuner/trial.h"

namespace blockmap::tuner {

struct State {
  std::string model_fingerprint;
  std::string job_fingerprint;
  std::vector<Trial> trials;

  bool operator==(const State&) const = default;
};

// Of all else that a measurement depends on: the command and the scripts that it names, the trials'
// arguments and the metric. The space and the limits may change.
std::string JobFingerprint(const Config& config);

std::string StateJson(const State& state);
absl::StatusOr<State> ParseState(absl::string_view text);

}  // namespace blockmap::tuner

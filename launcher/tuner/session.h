// Runs the trials that the search asks for, and keeps them on disk.
#pragma once

#include "absl/status/status.h"
#include "launcher/tuner/display.h"
#include "launcher/tuner/plans.h"
#include "launcher/tuner/search.h"
#include "launcher/tuner/search_results.h"
#include "launcher/tuner/state.h"
#include "launcher/tuner/workspace.h"

namespace blockmap::tuner {

class Session {
 public:
  // All arguments must outlive it.
  Session(const Config& config, const Plans& plans, const Workspace& workspace, Runner& runner);

  // One of these two comes first. Resuming refuses the trials of another program or job.
  absl::Status Resume(bool retries_failed);
  absl::Status StartOver();

  // Whenever this ends, the files hold every finished trial.
  absl::Status Search();

  SearchResults results() const { return {problem_, config_.metric, state_.trials}; }

 private:
  absl::Status Try(const Candidate& candidate, const SearchResults& before);
  absl::Status Save() const;

  const Config& config_;
  const Plans& plans_;
  const Workspace& workspace_;
  Runner& runner_;
  const Problem problem_;
  State state_;
  int last_id_ = 0;
  bool is_warm_ = false;  // A trial has run in this process.
  Display display_;
};

}  // namespace blockmap::tuner

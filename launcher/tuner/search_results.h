// A search so far, in the order and the words that its history, report and summary share.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "launcher/tuner/leaderboard.h"
#include "launcher/tuner/problem.h"

namespace blockmap::tuner {

struct SearchResults {
  // Leaves out the trials that say nothing of `problem`, which must outlive this.
  SearchResults(const Problem& problem, std::string metric, std::span<const Trial> all_trials);

  const Problem& problem;
  std::string metric;
  std::vector<Trial> trials;
  Leaderboard leaderboard;
  std::vector<Setting> tried;  // Those that fit first, and the best first in each group.
};

// "ips 5120, 21.5 MB, 1.2 s", or what went wrong.
std::string TrialText(const Trial& trial, const std::string& metric, const Rules& rules);

// Sentences on the leader and its runner-up, if there are any, and on what became of the others.
std::vector<std::string> SummaryLines(const SearchResults& results);

// Why a search that has ended has no leader.
absl::Status WhyNoWinner(const SearchResults& results);

}  // namespace blockmap::tuner

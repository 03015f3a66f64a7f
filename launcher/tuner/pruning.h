// Rules out settings without running them.
#pragma once

#include <vector>

#include "launcher/tuner/leaderboard.h"
#include "launcher/tuner/problem.h"

namespace blockmap::tuner {

// Gives open settings that cannot or need not run their reason.
void Prune(const Problem& problem, std::vector<SettingResult>& settings);

}  // namespace blockmap::tuner

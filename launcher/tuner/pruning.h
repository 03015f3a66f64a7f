// Rules out settings without running them.
#pragma once

#include <vector>

#include "launcher/tuner/problem.h"
#include "launcher/tuner/standings.h"

namespace blockmap::tuner {

// Gives open settings that cannot or need not run their reason.
void Prune(const Problem& problem, std::vector<Standing>& settings);

}  // namespace blockmap::tuner

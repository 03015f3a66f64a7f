#pragma once

#include <string>

#include "launcher/tuner/search_results.h"

namespace blockmap::tuner {

// One page with the summary, the leader's command if there is one, the charts and a table of the
// tried settings. It has no script and loads nothing.
std::string ReportHtml(const SearchResults& results, const std::string& best_command);

}  // namespace blockmap::tuner

#pragma once

#include <string>

#include "launcher/tuner/search_results.h"

namespace blockmap::tuner {

// One page with the summary, the chart and a table of the tried settings. It has no script and
// loads nothing.
std::string ReportHtml(const SearchResults& results);

}  // namespace blockmap::tuner

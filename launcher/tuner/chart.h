#pragma once

#include <string>

#include "launcher/tuner/search_results.h"

namespace blockmap::tuner {

// The class that the report's style sheet gives a setting's mark and row.
const char* StyleOf(const SearchResults& results, Setting setting);

// An SVG element: each tried setting's metric against its peak memory, and the limit. A mark links
// to "#s<setting>".
std::string ChartSvg(const SearchResults& results);

}  // namespace blockmap::tuner

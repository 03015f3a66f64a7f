#pragma once

#include <string>

#include "launcher/tuner/search_results.h"

namespace blockmap::tuner {

// The class that the report's style sheet gives a setting's mark and row.
const char* StyleOf(const SearchResults& results, Setting setting);

// SVG elements: each tried setting's metric against its peak memory and the limit, or against one
// of its dimensions. A mark links to "#s<setting>".
std::string MemoryChartSvg(const SearchResults& results);
std::string DimensionChartSvg(const SearchResults& results, int index);

}  // namespace blockmap::tuner

#pragma once

#include <string>

#include "launcher/tuner/search_results.h"

namespace blockmap::tuner {

// A row for each trial, those of the best setting first, with the column names of Paddle's tuner.
std::string HistoryCsv(const SearchResults& results);

}  // namespace blockmap::tuner

// Answers `blockmap inspect --variable NAME [--row R]`.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "blockmap/block_map.h"

namespace blockmap {

// Who owns `row` of the variable, or without a row all of its blocks. Optimizer state and gradients
// lead to their parameter. An unknown name is bad input, and the nearest one is suggested.
absl::StatusOr<std::string> LookUp(const BlockMap& map, const std::string& name,
                                   std::optional<int64_t> row);

// The blocks of a variable in a map from a log, which gives no shapes and so no rows.
absl::StatusOr<std::string> LookUpLogged(const BlockMap& map, const std::string& name);

}  // namespace blockmap

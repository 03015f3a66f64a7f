// block_map.json, which docs/block-map.md defines.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "blockmap/block_map.h"

namespace blockmap {

inline constexpr int kMapFormatVersion = 1;

// Begins `{"format": "blockmap", "format_version": 1` and has one variable or persistable a line.
std::string BlockMapJson(const BlockMap& map);

// Checks types, the ranges of numbers and that each owner is a pserver, so that sums of sizes in
// bytes fit 64 bits. Blocks are numbered afresh. They may leave gaps, overlap or be out of order.
absl::StatusOr<BlockMap> ParseBlockMap(absl::string_view text);

// A JSON string literal. Bytes that are not UTF-8 become U+FFFD.
std::string JsonString(absl::string_view text);

}  // namespace blockmap

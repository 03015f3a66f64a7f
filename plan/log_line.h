// The line that every transpile and every process of a job logs. docs/block-map.md defines it.
#pragma once

#include <string>

#include "absl/strings/string_view.h"
#include "blockmap/block_map.h"

namespace blockmap {

// The texts that come before the line's four parts. Quote keeps names from holding the last.
inline constexpr absl::string_view kLogFingerprint = "plan fingerprint=";
inline constexpr absl::string_view kLogPservers = " pservers=";
inline constexpr absl::string_view kLogOwners = " owners=";
inline constexpr absl::string_view kLogBlocks = " block map: ";

// What follows the time and the role.
std::string BlockMapLogLine(const BlockMap& map);

// Logs it whole, whatever the log level. `role` is "transpile", "pserver 3" or "trainer 0".
void LogBlockMap(absl::string_view role, const BlockMap& map);

}  // namespace blockmap

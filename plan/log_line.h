// The line that every transpile and every process of a job logs. docs/block-map.md defines it.
#pragma once

#include <string>

#include "absl/strings/string_view.h"
#include "blockmap/block_map.h"
#include "plan/epoch.h"

namespace blockmap {

// The texts that come before the line's parts, in order. Quote keeps names from holding the last.
inline constexpr absl::string_view kLogFingerprint = "plan fingerprint=";
inline constexpr absl::string_view kLogEpoch = " epoch=";
inline constexpr absl::string_view kLogStep = " step=";
inline constexpr absl::string_view kLogReason = " reason=";
inline constexpr absl::string_view kLogReplicas = " replicas=";
inline constexpr absl::string_view kLogPservers = " pservers=";
inline constexpr absl::string_view kLogOwners = " owners=";
inline constexpr absl::string_view kLogBlocks = " block map: ";

// What follows the time and the role.
std::string BlockMapLogLine(const BlockMap& map);
std::string BlockMapLogLine(const BlockMap& map, const EpochNote& epoch);

// Logs it whole, whatever the log level. `role` is "transpile", "pserver 3" or "trainer 0". A
// process calls this when it starts, with the plan that it was given.
void LogBlockMap(absl::string_view role, const BlockMap& map);
// The same for the map of a later epoch, when that comes into force.
void LogBlockMap(absl::string_view role, const BlockMap& map, const EpochNote& epoch);

}  // namespace blockmap

// Reads block map lines back, from among whatever else a line of a log holds.
#pragma once

#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/strings/string_view.h"
#include "blockmap/block_map.h"
#include "plan/epoch.h"

namespace blockmap {

// What a line tells of a map: never shapes, types or the names of blocks.
struct LoggedMap {
  enum Form {
    kWhole,           // With the fingerprint, the endpoints and the owners.
    kBlocksOnly,      // Ours, without its beginning.
    kFluid,           // Paddle 0.13's. Its block indexes have been turned into offsets.
    kFluidGradients,  // The second line that Paddle 0.13 logs.
  };
  Form form = kWhole;
  BlockMap map;

  bool operator==(const LoggedMap&) const = default;
};

struct Sighting {
  std::string role;                // "pserver 3", or empty if the line does not say.
  std::optional<LoggedMap> map;    // Absent if too little is left.
  std::string cut;                 // Where the line is cut: "in the owners". Empty if it is whole.
  std::optional<EpochNote> epoch;  // Absent in the line with which a process starts.
};

// Whether a block map line begins in `text`. Cheap, and never wrongly false.
bool MayHoldBlockMap(absl::string_view text);

// There can be several, since a line that is cut loses its newline too. Colour codes are ignored.
// Returns whether there was one.
bool FindBlockMaps(absl::string_view line, absl::FunctionRef<void(Sighting)> found);

// Whether `line` ends as a block map line does, as the first line of a rotated log may.
bool EndsLikeBlockMap(absl::string_view line);

}  // namespace blockmap

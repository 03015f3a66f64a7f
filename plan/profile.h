// The profile that a run writes, which docs/placement.md defines: an entry from each pserver.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace blockmap {

inline constexpr int kProfileFormatVersion = 1;

struct TouchedRange {
  int64_t first_row = 0;
  int64_t rows = 0;
  int64_t touches = 0;  // A row counts each time that a trainer pulls it or pushes it.
};

struct ProfileEntry {
  struct Table {
    std::string name;
    int64_t rows = 0;
    std::vector<TouchedRange> ranges;  // They tile the pserver's blocks.
  };

  std::string plan;  // Its fingerprint.
  int pserver = 0;
  int64_t trainer_steps = 0;  // Of all trainers together.
  std::vector<Table> tables;
};

// What a profile's text becomes when a pserver has new figures. An entry is a line, and replaces
// that pserver's earlier one and all of other plans.
std::string WithEntry(absl::string_view text, const ProfileEntry& entry);
// Whether WithEntry would lose nothing but an earlier profile.
bool IsProfileOrEmpty(absl::string_view text);

struct RangeRate {
  int64_t first_row = 0;
  int64_t end_row = 0;
  double touches = 0;  // In one step of one trainer.
};
// By name, ranges that tile each table, in order.
using Profile = std::map<std::string, std::vector<RangeRate>>;

absl::StatusOr<Profile> ParseProfile(absl::string_view text);

}  // namespace blockmap

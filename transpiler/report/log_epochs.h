// Sorts the epochs that processes logged into the runs of their job. A job that restarts appends to
// the same logs and counts its epochs from 1 again, so a number alone does not name an epoch.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "plan/epoch.h"

namespace blockmap {

struct EpochLine {
  std::optional<EpochNote> note;  // Absent in the line with which a process starts.
  size_t map = 0;                 // Equal maps have equal numbers.
  std::string source;
};

// What one role logged in one file, in order.
struct RoleLines {
  std::optional<int64_t> pserver;  // Its index, if it is one.
  bool is_trainer = false;
  std::vector<EpochLine> lines;
};

// One map that was logged for an epoch.
struct EpochAccount {
  EpochNote note;
  size_t map = 0;
  std::vector<std::string> sources;
};

struct JobRun {
  std::optional<size_t> first_map;
  // By number. The commonest account comes first, and any other is a disagreement.
  std::map<int64_t, std::vector<EpochAccount>> epochs;
};

// Goes by the order of lines alone, since hosts' clocks differ and a log may have no times.
std::vector<JobRun> SortIntoRuns(const std::vector<RoleLines>& roles);

}  // namespace blockmap

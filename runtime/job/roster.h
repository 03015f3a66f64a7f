// Which of a plan's pservers take part in an epoch, and so which owner of a block answers for it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "blockmap/block_map.h"

namespace blockmap {

struct Roster {
  // In a job's first epoch all are there, and pserver 0 coordinates.
  explicit Roster(size_t pservers) : is_present(pservers, true) {}

  int size() const { return static_cast<int>(is_present.size()); }
  int count() const { return static_cast<int>(std::ranges::count(is_present, true)); }

  // For a Block, or a replicated Persistable. Its primary is the first owner that is present.
  template <typename Owned, typename Visit>
  void ForEachOwner(const Owned& owned, const Visit& visit) const {
    if (is_present[owned.pserver]) visit(owned.pserver);
    for (const int replica : owned.replicas) {
      if (is_present[replica]) visit(replica);
    }
  }
  template <typename Owned>
  int PrimaryOf(const Owned& owned) const {
    if (owned.pserver < 0 || is_present[owned.pserver]) return owned.pserver;
    for (const int replica : owned.replicas) {
      if (is_present[replica]) return replica;
    }
    return -1;
  }

  uint32_t epoch = 1;
  std::vector<bool> is_present;
  int coordinator = 0;
};

}  // namespace blockmap

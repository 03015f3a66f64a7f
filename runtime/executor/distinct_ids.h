// Numbers ids in the order of their first appearance, which no layout can change.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/container/flat_hash_map.h"

namespace blockmap {

class DistinctIds {
 public:
  // Unlike clear(), erasing everything keeps the table's memory for the next step.
  void Clear() {
    indexes_.erase(indexes_.begin(), indexes_.end());
    ids_.clear();
  }

  int64_t IndexOf(int64_t id) {
    const auto [entry, is_new] = indexes_.try_emplace(id, size());
    if (is_new) ids_.push_back(id);
    return entry->second;
  }

  int64_t size() const { return std::ssize(ids_); }
  const std::vector<int64_t>& ids() const { return ids_; }

 private:
  absl::flat_hash_map<int64_t, int64_t> indexes_;
  std::vector<int64_t> ids_;
};

}  // namespace blockmap

#pragma once

#include <string>
#include <vector>

namespace blockmap {

// What --continue-from cannot tell by itself of how a model differs from its checkpoint's. A name
// also stands for those that continue it after a dot, as `tower` does for `tower.0.weight`.
struct ModelChanges {
  std::vector<std::string> renames;   // "OLD=NEW"
  std::vector<std::string> left_out;  // The checkpoint's names.

  bool empty() const { return renames.empty() && left_out.empty(); }
};

}  // namespace blockmap

#include "runtime/server/prepared_steps.h"

namespace blockmap::server {

PreparedSteps::PreparedSteps(const BlockMap& map)
    : takes_part_(map.pservers.size()),
      steps_(map.trainers, std::vector<int64_t>(map.pservers.size())) {
  for (const Variable& variable : map.variables) {
    for (const Block& block : variable.blocks) takes_part_[block.pserver] = block.pserver != 0;
  }
}

bool PreparedSteps::AllHave(int rank, int64_t step) const {
  for (size_t pserver = 0; pserver < takes_part_.size(); ++pserver) {
    if (takes_part_[pserver] && steps_[rank][pserver] != step) return false;
  }
  return true;
}

}  // namespace blockmap::server

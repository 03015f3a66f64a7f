#include "runtime/server/totals_desk.h"

#include "base/status.h"

namespace blockmap::server {

TotalsDesk::TotalsDesk(const std::vector<update::Stage>& stages, int64_t most_totals)
    : most_totals_(most_totals) {
  for (const update::Stage& stage : stages) {
    if (stage.participants > 0) tables_[stage.number].participants = stage.participants;
  }
}

absl::Status TotalsDesk::Add(int pserver, int64_t stage, std::span<const PartialTotal> parts) {
  const auto found = tables_.find(stage);
  if (found == tables_.end() || found->second.requests[pserver].open) {
    return BadInput("its sums of stage ", stage, " are repeated or not wanted");
  }
  Table& table = found->second;
  Request& request = table.requests[pserver];
  request.open = true;
  ++table.open_requests;
  request.ids.clear();
  for (const PartialTotal& part : parts) {
    request.ids.push_back(part.id);
    table.sums[part.id].Merge(part.sum);
  }
  if (std::ssize(table.sums) > most_totals_) return BadInput("its sums are more than the plan has");
  return absl::OkStatus();
}

bool TotalsDesk::IsComplete(int64_t stage) const {
  const Table& table = tables_.at(stage);
  return table.open_requests >= table.participants;
}

}  // namespace blockmap::server

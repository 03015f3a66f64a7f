#include "plan/figures.h"

#include <algorithm>

namespace blockmap {

Rows RowsOf(const Variable& variable, int64_t offset_elements, int64_t size_elements) {
  const int64_t width = std::max<int64_t>(variable.row_elements(), 1);
  const int64_t first = offset_elements / width;
  if (size_elements == 0) return {first, 0};
  return {first, (offset_elements + size_elements - 1) / width - first + 1};
}

Balance BalanceOf(const BlockMap& map) {
  Balance balance;
  balance.pservers.resize(map.pservers.size());
  for (const Variable& variable : map.variables) {
    const int64_t element_bytes = variable.element_bytes();
    for (const Block& block : variable.blocks) {
      for (Load* load : {&balance.pservers.at(block.pserver), &balance.total}) {
        load->blocks += 1;
        load->elements += block.size_elements;
        load->bytes += block.size_elements * element_bytes;
        load->traffic_bytes = std::min(load->traffic_bytes + block.traffic_bytes, kMaxTrafficBytes);
      }
      for (const int replica : block.replicas) {
        balance.pservers.at(replica).replica_blocks += 1;
        balance.pservers.at(replica).replica_elements += block.size_elements;
      }
    }
  }
  for (int j = 0; j < std::ssize(balance.pservers); ++j) {
    const Load& load = balance.pservers[j];
    if (load.is_idle()) balance.idle.push_back(j);
    if (load.elements > balance.pservers[balance.fullest].elements) balance.fullest = j;
  }
  if (balance.total.elements > 0) {
    const double mean =
        static_cast<double>(balance.total.elements) / static_cast<double>(map.pservers.size());
    balance.imbalance = static_cast<double>(balance.pservers[balance.fullest].elements) / mean;
    // The mean is always a bound, also for a map that states none.
    balance.lower_bound = std::max(1.0, static_cast<double>(map.lower_bound_elements) / mean);
  }
  balance.has_traffic = map.lower_bound_traffic_bytes > 0;
  if (balance.total.traffic_bytes > 0) {
    const double mean =
        static_cast<double>(balance.total.traffic_bytes) / static_cast<double>(map.pservers.size());
    const Load busiest = std::ranges::max(balance.pservers, {}, &Load::traffic_bytes);
    balance.traffic_imbalance = static_cast<double>(busiest.traffic_bytes) / mean;
    // Rounding each block to bytes may put the busiest just below the bound.
    balance.traffic_lower_bound =
        std::max(1.0, std::min(static_cast<double>(map.lower_bound_traffic_bytes) / mean,
                               balance.traffic_imbalance));
  }
  return balance;
}

}  // namespace blockmap

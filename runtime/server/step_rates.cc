#include "runtime/server/step_rates.h"

#include <algorithm>

namespace blockmap::server {

StepRates::StepRates(const update::Shard& shard) : shard_(shard) {
  const std::vector<std::string>& scalars = shard.compiled().received_scalars;
  for (const std::string& name : shard.map().learning_rates) {
    const auto found = std::ranges::find(scalars, name);
    if (found != scalars.end()) pushed_.push_back(found - scalars.begin());
  }
}

// A rate of 0 moves nothing. It is also what a script's frozen parameters are given.
void StepRates::Add(double rate) {
  if (rate > 0 && std::ranges::count(rates_, rate) == 0) rates_.push_back(rate);
}

std::span<const double> StepRates::After(std::span<const update::Contribution* const> parts) {
  const std::vector<OwnedBlock>& blocks = shard_.arena().blocks;
  const auto was_updated = [&](size_t block) {
    return !blocks[block].variable->frozen() &&
           std::ranges::any_of(parts, [&](const auto* part) { return !part->is_absent[block]; });
  };
  rates_.clear();
  for (size_t block = 0; block < blocks.size(); ++block) {
    if (blocks[block].variable->own_rate || !was_updated(block)) continue;
    Add(shard_.rate());
    for (const size_t scalar : pushed_) Add(parts.front()->scalars[scalar]);
    break;
  }
  for (size_t block = 0; block < blocks.size(); ++block) {
    const std::optional<double> own_rate = blocks[block].variable->own_rate;
    if (own_rate && was_updated(block)) Add(*own_rate);
  }
  return rates_;
}

}  // namespace blockmap::server

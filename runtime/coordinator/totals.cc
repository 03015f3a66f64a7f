#include "runtime/coordinator/totals.h"

#include <algorithm>

#include "absl/algorithm/container.h"
#include "base/status.h"

namespace blockmap::coordinator {
namespace {

// No op of an update has more than two, and no block's update has nearly so many ops.
int64_t MaxTotals(const BlockMap& map) { return 64 * (std::ssize(map.persistables) + 1); }

}  // namespace

Totals::Totals(const BlockMap& map, const Members& members)
    : members_(members), has_replicas_(map.replicas > 1), max_totals_(MaxTotals(map)) {}

int64_t Totals::MaxMessageBytes(const BlockMap& map) {
  constexpr int64_t kBytesOfSum = sizeof(kernels::ExactSum) + 32;
  // With replicas there is a sum for each set of owners.
  if (map.replicas > 1) return wire::kMaxPlanBytes;
  return wire::kMaxMemberMessageBytes + MaxTotals(map) * kBytesOfSum;
}

absl::Status Totals::Add(int server, const wire::Control& message) {
  const wire::PartialTotals& partial = message.partial_totals();
  Stage& stage = stages_[partial.stage()];
  Request& request = stage.requests[server];
  if (request.is_open || (stage.open_requests > 0 && stage.step != partial.step())) {
    return wire::Unexpected(message);
  }
  stage.step = partial.step();
  request.is_open = true;
  request.is_repeated = partial.is_repeated();
  request.ids.assign(partial.wanted().begin(), partial.wanted().end());
  for (const int64_t id : request.ids) totals_ += stage.sums.try_emplace(id).second ? 1 : 0;
  for (const wire::PartialTotals::Sum& sum : partial.sums()) {
    if (sum.limbs_size() != kernels::ExactSum::kLimbs) return wire::Unexpected(message);
    const auto total = stage.sums.find(sum.id());
    if (total == stage.sums.end()) return wire::Unexpected(message);
    if (has_replicas_ && !stage.counted.emplace(sum.id(), sum.first_block()).second) continue;
    kernels::ExactSum part = {.non_finite_terms = sum.non_finite_terms()};
    absl::c_copy(sum.limbs(), part.limbs);
    total->second.Merge(part);
  }
  if (std::max<int64_t>(totals_, std::ssize(stages_)) > max_totals_) {
    return BadInput("its sums are more than the plan has");
  }
  if (++stage.open_requests >= std::min(partial.participants(), members_.roster().count()))
    Answer(stage);
  return absl::OkStatus();
}

void Totals::Answer(Stage& stage) const {
  for (auto& [server, request] : stage.requests) {
    if (!std::exchange(request.is_open, false) || request.is_repeated) continue;
    const wire::Message message;
    wire::Totals& totals = *message->mutable_totals();
    totals.set_step(stage.step);
    for (const int64_t id : request.ids) totals.add_values(stage.sums[id].Value());
    members_.TellServer(server, *message);
  }
  for (auto& each : stage.sums) each.second = {};
  stage.counted.clear();
  stage.open_requests = 0;
}

}  // namespace blockmap::coordinator

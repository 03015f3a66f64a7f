#include "runtime/serving/step_holds.h"

#include <algorithm>

namespace blockmap::serving {

void StepHolds::Switch(checkpoint::StepId step) {
  current_ = {std::move(step), current_.switches + 1};
  std::erase_if(holds_, [&](const auto& each) {
    return current_.switches - each.second.switches > kMaxLaterSteps;
  });
}

absl::StatusOr<checkpoint::StepId> StepHolds::Hold(int64_t reader, const std::string& id) {
  if (current_.step.id.empty()) return absl::UnavailableError("it has yet to load a checkpoint");
  if (id.empty() || id == current_.step.id) return (holds_[reader] = current_).step;
  const auto held =
      std::ranges::find(holds_, id, [](const auto& each) { return each.second.step.id; });
  if (held == holds_.end())
    return absl::AbortedError("the step that this reader held is no longer served");
  return (holds_[reader] = held->second).step;
}

std::vector<std::string> StepHolds::Kept() const {
  std::vector<std::string> ids = {current_.step.id};
  for (const auto& each : holds_) {
    if (std::ranges::find(ids, each.second.step.id) == ids.end())
      ids.push_back(each.second.step.id);
  }
  return ids;
}

}  // namespace blockmap::serving

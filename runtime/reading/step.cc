#include "runtime/reading/step.h"

#include "base/status.h"
#include "base/text.h"
#include "runtime/reading/fork_guard.h"

namespace blockmap::reading {

std::shared_ptr<const Step> Step::Make(checkpoint::StepId id, Variables variables,
                                       const Step* earlier) {
  const std::shared_ptr<Family> family =
      earlier != nullptr ? earlier->family_ : std::make_shared<Family>();
  std::shared_ptr<const Step> step(new Step(std::move(id), std::move(variables), family));
  const ForkGuard guard;
  const std::lock_guard lock(family->mutex);
  std::erase_if(family->steps, [](const auto& each) { return each.expired(); });
  family->steps.push_back(step);
  return step;
}

absl::StatusOr<const Variable*> Step::Find(const std::string& name) const {
  if (const auto found = variables_.find(name); found != variables_.end()) return &found->second;
  std::vector<std::string> names;
  for (const auto& each : variables_) names.push_back(each.first);
  return BadInput("there is no variable ", Quote(name), ", but ", QuoteSome(names));
}

void Step::Fold() const {
  const ForkGuard guard;
  const std::lock_guard lock(family_->mutex);
  std::vector<std::shared_ptr<const Step>> steps;
  for (const auto& each : family_->steps) {
    if (auto step = each.lock()) steps.push_back(std::move(step));
  }
  for (const auto& [name, variable] : variables_) {
    std::vector<const Variable*> live;
    for (const auto& step : steps) {
      if (const auto same = step->variables_.find(name); same != step->variables_.end()) {
        live.push_back(&same->second);
      }
    }
    variable.Fold(live);
  }
}

}  // namespace blockmap::reading

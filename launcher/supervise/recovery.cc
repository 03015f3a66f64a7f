#include "launcher/supervise/recovery.h"

#include <algorithm>
#include <utility>

namespace blockmap::launcher {

void Recovery::OnEvent(int process, const Event& event) {
  if (event.kind == Event::Kind::kAllTrainersJoined) has_started_ = true;
  if (event.kind == Event::Kind::kReplaceable) obstacles_[process] = event.message;
}

void Recovery::OnEpoch(const JobEpoch& epoch) {
  is_present_ = epoch.is_present;
  has_replicas_ = epoch.map.replicas > 1;
  has_started_ = epoch.number > 1;
  // An epoch that still has a lost pserver began before that loss.
  std::erase_if(losses_, [&](const Loss& loss) {
    return !loss.pserver || *loss.pserver >= std::ssize(is_present_) || !is_present_[*loss.pserver];
  });
}

bool Recovery::HasPlaceFor(int pserver) const {
  return is_present_.empty() || pserver < std::ssize(is_present_);
}

bool Recovery::IsPresent(int pserver) const {
  if (is_present_.empty()) return true;
  return HasPlaceFor(pserver) && is_present_[pserver] &&
         std::ranges::none_of(losses_, [&](const Loss& loss) { return loss.pserver == pserver; });
}

bool Recovery::MayOutlive(int pserver) const {
  for (int other = 0; has_replicas_ && has_started_ && other < std::ssize(is_present_); ++other) {
    if (other != pserver && IsPresent(other)) return true;
  }
  return false;
}

std::optional<std::string> Recovery::ObstacleOf(int process) const {
  const auto found = obstacles_.find(process);
  return found == obstacles_.end() ? std::nullopt : std::optional(found->second);
}

void Recovery::Open(Loss loss) {
  Close(loss.process);
  losses_.push_back(std::move(loss));
}

void Recovery::Close(int process) {
  std::erase_if(losses_, [&](const Loss& loss) { return loss.process == process; });
}

}  // namespace blockmap::launcher

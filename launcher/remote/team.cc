#include "launcher/remote/team.h"

namespace blockmap::launcher {

const Site* FirstPserversSite(const Team& team) {
  for (const Site& site : team) {
    if (!site.share.pservers.empty()) return &site;
  }
  return nullptr;
}

void DismissTeam(const Team& team, int exit_status) {
  using Clock = std::chrono::steady_clock;
  for (const Site& site : team) {
    if (site.remote != nullptr) site.remote->Dismiss(exit_status);
  }
  const Clock::time_point deadline = Clock::now() + std::chrono::seconds(5);
  for (const Site& site : team) {
    if (site.remote == nullptr) continue;
    for (site.remote->Pump(); site.remote->loss().empty() && Clock::now() < deadline;
         site.remote->Pump()) {
      site.remote->Wait(std::chrono::milliseconds(100));
    }
  }
}

}  // namespace blockmap::launcher

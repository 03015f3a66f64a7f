#include "runtime/server/dismissal.h"

#include <atomic>

namespace blockmap::server {
namespace {

std::atomic<bool> is_dismissed = false;

}  // namespace

void WatchDismissal() {
  struct sigaction action {};
  action.sa_handler = [](int /*signal*/) { is_dismissed = true; };
  action.sa_flags = SA_RESTART;
  sigaction(kDismissalSignal, &action, nullptr);
}

bool IsDismissed() { return is_dismissed; }

}  // namespace blockmap::server

// With SIGUSR2 a launcher tells a pserver that no trainer is left to come. It kills one that no
// trainer has joined, which tells the launcher that there was nothing to finish.
#pragma once

#include <csignal>

namespace blockmap::server {

inline constexpr int kDismissalSignal = SIGUSR2;

// From here on the signal no longer ends the process.
void WatchDismissal();
bool IsDismissed();

}  // namespace blockmap::server

// How a pserver learns that no trainer is left to come: from a launcher by SIGUSR2, or by the end
// of the script that started it. Either kills one that no trainer has joined, which tells a
// launcher that there was nothing to finish.
#pragma once

#include <sys/types.h>

#include <csignal>
#include <optional>

namespace blockmap {

inline constexpr int kDismissalSignal = SIGUSR2;

// From here on a dismissal no longer ends the process.
void WatchDismissal();
bool IsDismissed();

// For a script's own pserver, whose standard input is the lifeline of base/lifeline.h.
void DismissWhenScriptEnds();
// That script's process, once it has ended.
std::optional<pid_t> EndedScript();

}  // namespace blockmap

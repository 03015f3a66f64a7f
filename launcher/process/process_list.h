// Finds processes that are not children of this one.
#pragma once

#include <sys/types.h>

#include <string>

namespace blockmap::launcher {

// A zombie does not count.
bool GroupHasLivingMember(pid_t group);

// All that have "NAME=value": a daemon has left its process group, but not its environment.
void KillProcessesWith(const std::string& variable);

}  // namespace blockmap::launcher

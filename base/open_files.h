// The limit on the files and sockets that a process may have open.
#pragma once

#include <cstdint>

#include "absl/status/status.h"

namespace blockmap {

// Raises the soft limit to `wanted`, as far as the hard limit allows. It never lowers it.
void RaiseOpenFileLimit(uint64_t wanted);

// Fails, naming the limit and the remedy, unless the process can open `count` more files. It is for
// use before and after calls that would crash, wait or name another cause when they have too few.
absl::Status CheckCanOpenFiles(int64_t count);

}  // namespace blockmap

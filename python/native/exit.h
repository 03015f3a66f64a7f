// Ends a script's part in its job by the status that the script exits with.
//
// Python runs its exit handlers alike after `sys.exit("an error")` and after a script's last line,
// and tells them nothing. The C library does tell its own, once the interpreter is gone.
#pragma once

#include <sys/types.h>

#include <utility>
#include <vector>

#include "blockmap/client.h"

namespace blockmap::python {

// A child process, and the pipe that its log comes through.
using OwnPserver = std::pair<pid_t, int>;

// `client` must never be destroyed. With `has_failed`, the trainer finishes all the same, and the
// status becomes 1.
void EndJobAtExit(Client& client, bool has_failed, std::vector<OwnPserver> own_pservers);

}  // namespace blockmap::python

// For a pserver that an engine starts again with its first command, and which so cannot know
// whether it is to start a job or to join one.
#pragma once

#include "blockmap/client.h"

namespace blockmap::launcher {

// Asks the job's other pservers. If they have started, this waits until they have either gone on
// without pserver `index` or ended, but no longer than the connect timeout.
bool HasJobGoneOnWithout(int index, const JobOptions& job);

}  // namespace blockmap::launcher

// The hidden command that removes a script's temporary folder if the script is killed.
#pragma once

#include "cli/command.h"

namespace blockmap::cli {

Run CleanUpCommand(Flags& flags);

}  // namespace blockmap::cli

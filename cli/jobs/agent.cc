#include "launcher/remote/agent.h"

#include "cli/command.h"

namespace blockmap::cli {

Run AgentCommand(Flags& /*flags*/) {
  return [] { return launcher::RunSshAgent().status(); };
}

}  // namespace blockmap::cli

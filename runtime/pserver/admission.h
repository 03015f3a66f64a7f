// Whether a caller belongs to this job, and what it is told if it does.
#pragma once

#include "runtime/pserver/share.h"
#include "runtime/wire/message.h"

namespace blockmap::pserver {

// All three are for a pserver that has its charter.
absl::Status CheckHello(const Context& context, const wire::Hello& hello);
void SendWelcome(const Context& context, const Share& share, const wire::Epoch& epoch,
                 const wire::Hello& hello, connection::Connection& caller);
// What this pserver says to the coordinator.
wire::Hello OwnHello(const Context& context, const wire::Epoch& epoch);

}  // namespace blockmap::pserver

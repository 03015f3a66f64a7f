// How trainer 0 chooses the next epoch from where the pservers stand. No epoch can do without it,
// so it needs no election. docs/protocol.md has the rules, and why no epoch has a rival.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/client/calls.h"

namespace blockmap::client {

// The last epoch that anyone has seen come into force. Its number is 0 if nobody has.
const wire::Epoch& LastInForce(std::span<const Call> calls, const wire::Epoch& own);

// By pserver: where to ask, or nothing for one that is not needed. Those of a migration's target
// are among them.
std::vector<std::string> EndpointsToAsk(std::span<const Call> calls, const wire::Epoch& last);

// Once each of those has answered or is given up. Absent if no pserver of `last` is left.
std::optional<wire::Epoch> ChooseNextEpoch(std::span<const Call> calls, const wire::Epoch& last,
                                           uint32_t number);

}  // namespace blockmap::client

#pragma once

#include "proto/wire.pb.h"
#include "runtime/server/server.h"

namespace blockmap::pserver {

// All but the text.
void FillStatus(const server::Server& server, const update::Shard& shard, wire::Status& status);

}  // namespace blockmap::pserver

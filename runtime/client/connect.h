// Client::Connect, for the built-in trainer.
#pragma once

#include "blockmap/client.h"
#include "runtime/protocol/machine.h"

namespace blockmap {

// Pservers refuse a trainer whose terms are not the job's.
absl::StatusOr<std::unique_ptr<Client>> ConnectOnTerms(const JobOptions& options, int rank,
                                                       const protocol::Terms& terms);

}  // namespace blockmap

// The ops of a trainer's program that talk to pservers. docs/programs.md defines them.
#pragma once

#include <functional>

#include "absl/status/statusor.h"
#include "blockmap/client.h"
#include "runtime/executor/tensor.h"

namespace blockmap {

using Transfer = std::function<absl::Status(Client&)>;

bool IsTransfer(const Op& op);

// For a push, or for a request for rows, which are there after the client's next Wait. The scope
// must outlive the result.
absl::StatusOr<Transfer> BindTransfer(const BlockMap& map, const Op& op, Scope& scope);

}  // namespace blockmap

// The ops of a trainer's program that talk to pservers. docs/programs.md defines them.
#pragma once

#include <functional>

#include "absl/status/statusor.h"
#include "blockmap/client.h"
#include "runtime/executor/tensor.h"

namespace blockmap {

using Transfer = std::function<absl::Status(Client&)>;

bool IsTransfer(const Op& op);

// For a push, a sum over trainers, or a request for rows, which are there after the client's next
// Wait. `samples` holds those of the step under way. It and the scope must outlive the result.
// With `is_ahead`, rows are only prefetched.
absl::StatusOr<Transfer> BindTransfer(const BlockMap& map, const Op& op, const int64_t& samples,
                                      Scope& scope, bool is_ahead = false);

}  // namespace blockmap

// Offers a pserver's status as Prometheus metrics. docs/monitoring.md lists them.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "cli/command.h"
#include "runtime/job/status_board.h"

namespace blockmap::cli {

void DeclarePrometheus(Flags& flags, std::string& target);

// From that flag's "[HOST:]PORT". Each pserver adds its index to the port.
absl::StatusOr<std::string> MetricsEndpoint(const std::string& flag, int pserver);

// They are offered for as long as the result lives, which `board` must outlive. Null for an empty
// flag.
absl::StatusOr<std::shared_ptr<void>> OfferMetrics(const std::string& flag, int pserver,
                                                   const StatusBoard& board);

}  // namespace blockmap::cli

// Client::Connect, for the built-in trainer and for Python.
#pragma once

#include <functional>

#include "blockmap/client.h"
#include "runtime/client/buffers.h"
#include "runtime/protocol/machine.h"

namespace blockmap {

class InnerClient : public Client {
 public:
  virtual std::vector<client::ParameterPages> Pages() const = 0;
  // Like GiveState, but a checkpoint that is due goes on waiting for that call or for a step.
  virtual absl::Status GiveStateForNow(const TrainerState& state) = 0;
};

// Pservers refuse a trainer whose terms are not the job's. While a call waits it asks
// `is_interrupted` ten times a second, and ends the job if that says so.
absl::StatusOr<std::unique_ptr<InnerClient>> ConnectOnTerms(
    const JobOptions& options, int rank, const protocol::Terms& terms,
    std::function<bool()> is_interrupted = nullptr);

}  // namespace blockmap

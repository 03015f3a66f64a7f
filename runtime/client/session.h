// A trainer's node with its network: what lets the trainer's own thread call it, and wait for it.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "runtime/client/trainer_node.h"
#include "runtime/transport/network.h"

namespace blockmap::client {

class Session {
 public:
  // The references must outlive it. While a call waits it asks `is_interrupted`, if that is set.
  Session(const TrainerNode::Settings& settings, BlockMap& map, Buffers& buffers,
          Reporter& reporter, std::function<bool()> is_interrupted);

  // Dials every pserver. Trainer 0 also sends the plan to those that have none.
  absl::Status Connect();
  bool is_connected() const { return network_ != nullptr; }

  // Outside Call, Queue and Look, only for what says that it needs no lock.
  TrainerNode& trainer() { return trainer_; }
  // Once the job has failed, it returns that failure instead.
  absl::Status Call(absl::FunctionRef<absl::Status()> call);
  // Likewise, and cheaper, for a call that only queues frames. A step has one for each variable.
  absl::Status Queue(absl::FunctionRef<absl::Status()> call);
  template <typename Read>
  auto Look(const Read& read) {
    decltype(read()) value{};
    network_->CallBriefly([&] { value = read(); });
    return value;
  }
  // Returns once all that was asked for is where the caller looks for it.
  absl::Status Wait();
  absl::Status CallAndWait(absl::FunctionRef<absl::Status()> call);

  absl::Status Close();
  void Abort(const std::string& reason);

 private:
  void WaitUntil(absl::FunctionRef<bool()> condition);
  absl::Status SendPlanToThoseWithout();

  const BlockMap& map_;
  const int rank_;
  const int memory_;
  const Terms terms_;
  const std::function<bool()> is_interrupted_;
  TrainerNode trainer_;
  bool is_closed_ = false;
  std::unique_ptr<transport::Network> network_;  // Last, since its threads use the rest.
};

}  // namespace blockmap::client

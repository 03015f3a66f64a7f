// Gives a machine its links, its clock and a thread for its work.
#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <thread>

#include "runtime/transport/grpc_links.h"
#include "runtime/transport/local_links.h"

namespace blockmap::transport {

class Network {
 public:
  // `memory` is the descriptor to share with processes of this host. With -1, all links are TCP.
  // Both must outlive the result. `job` gives the credentials.
  static absl::StatusOr<std::unique_ptr<Network>> Start(protocol::Machine& machine, int memory,
                                                        const JobOptions& job,
                                                        Service service = Service::kJob);
  // Cuts whatever links are left.
  ~Network();

  // Fails if the limit on open files leaves no room for links with so many peers.
  absl::Status Listen(const std::string& endpoint, int64_t peers);
  // A patient call goes on until the pserver is up.
  void Dial(int pserver, const std::string& endpoint, bool patient = true) {
    Call([&] { grpc_->Dial(pserver, endpoint, patient); });
  }
  // Ends the local links with a process that is gone, once what it has sent has been read.
  void HangUpOn(pid_t process) {
    Call([&] { local_->HangUpOn(process); });
  }

  // The machine may be used only within these three.
  void Call(absl::FunctionRef<void()> event) { hub_->Call(event); }
  void WaitUntil(absl::FunctionRef<bool()> condition) { hub_->WaitUntil(condition); }
  bool WaitFor(std::chrono::milliseconds most, absl::FunctionRef<bool()> condition) {
    return hub_->WaitFor(most, condition);
  }
  // Likewise only within them.
  const std::vector<int>& planless() const { return grpc_->planless(); }

 private:
  Network() = default;
  void Work(protocol::Duration tick_period);
  void WarnIfOutOfFiles();

  std::shared_ptr<Hub> hub_;
  std::unique_ptr<LocalLinks> local_;
  std::unique_ptr<GrpcLinks> grpc_;
  bool shares_memory_ = false;
  std::atomic<bool> is_listening_ = false;
  std::atomic<bool> stopping_ = false;
  std::thread worker_;
};

}  // namespace blockmap::transport

// Gives a node its links, its clock and its threads.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "runtime/connection/node.h"
#include "runtime/transport/job_sequence.h"
#include "runtime/transport/opening.h"

namespace blockmap::transport {

struct NetworkOptions {
  // The descriptor to share with processes of this host. With -1, all links are TCP.
  int memory = -1;
  int io_threads = 1;
  bool is_pserver = false;  // It then has one more thread, for long tasks.
  Service service = Service::kJob;
  int job = 0;                  // What a trainer dials for, as in Call.
  JobSequence* jobs = nullptr;  // Of a pserver that may serve several.
};

class Network {
 public:
  // The node's options give the credentials. It and the memory must outlive the result.
  static absl::StatusOr<std::unique_ptr<Network>> Start(connection::Node& node,
                                                        const NetworkOptions& options);
  // Cuts whatever links are left. From then on the node may only be asked for its outcome.
  ~Network();

  // Fails if the limit on open files leaves no room for links with so many peers.
  absl::Status Listen(const std::string& endpoint, int64_t peers);
  // A patient call goes on until the pserver is up.
  void Dial(int pserver, const std::string& endpoint, bool is_patient = true);
  // Ends the local links with a process that is gone, once what it has sent has been read.
  void HangUpOn(pid_t process);

  // The node and its handler may be used only within these four. One thread at a time may wait.
  void Call(absl::FunctionRef<void()> event);
  void CallBriefly(absl::FunctionRef<void()> call);  // It may only read, or queue frames.
  void WaitUntil(absl::FunctionRef<bool()> condition);
  bool WaitFor(std::chrono::milliseconds timeout, absl::FunctionRef<bool()> condition);
  // Likewise only within them: the pservers that have turned a call away for want of a plan.
  const std::vector<int>& planless() const;

 private:
  struct Parts;

  explicit Network(std::unique_ptr<Parts> parts);

  std::unique_ptr<Parts> parts_;
};

}  // namespace blockmap::transport

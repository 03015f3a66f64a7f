// Links over TCP: each is one gRPC stream of raw buffers. No other file includes gRPC's headers.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "runtime/transport/credentials.h"
#include "runtime/transport/hub.h"

namespace blockmap::transport {

// What a pserver answers: a job's records, or before that only the one that brings its plan.
enum class Service { kJob, kLobby };

// Who may be at the other end of a link. With neither of these it must be this process's own user,
// unless it is a pserver on another address than loopback, which only runs with one of them.
struct Access {
  std::optional<Credentials> credentials;
  bool is_insecure = false;

  bool checks_user() const { return !credentials && !is_insecure; }
};

// It has a thread of its own, which takes the hub's lock for each event.
class GrpcLinks {
 public:
  // Offered the local name that a dialed pserver gives. True if it has opened a link there instead.
  using Shortcut = std::function<bool(const std::string& local_name, int pserver)>;

  GrpcLinks(std::shared_ptr<Hub> hub, Shortcut shortcut, Access access, Service service);
  // CloseAll must have been called.
  ~GrpcLinks();

  // Without the hub's lock. Callers are told `local_name`.
  absl::Status Listen(const std::string& endpoint, const std::string& local_name);
  // The rest is for use within an event. A patient call goes on until the pserver is up.
  void Dial(int pserver, const std::string& endpoint, bool patient);
  // Patiently, and with no shortcut.
  void Redial(int pserver);
  void CloseAll();
  // Those that have turned a dial away for want of a plan, in the order in which they first did.
  const std::vector<int>& planless() const;

 private:
  struct State;
  class Stream;

  std::shared_ptr<State> state_;
};

}  // namespace blockmap::transport

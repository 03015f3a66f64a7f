// One attempt to open a TCP connection to a process of ours.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>

#include "runtime/transport/access.h"
#include "runtime/transport/event_loop.h"
#include "runtime/transport/opening.h"

namespace blockmap::transport {

struct Call {
  std::string endpoint;
  Access access;
  Service service = Service::kJob;
  std::chrono::milliseconds timeout = kHandshakeTimeout;  // For each of the host's addresses.
  int job = 0;  // Among those of a script, from 1. With 0, any.
};

struct CallResult {
  enum class Outcome {
    kAccepted,
    kUnreachable,  // As if it had not been started yet.
    kHasNoPlan,
    kIsInEarlierJob,
    kObstructed,  // Something else is wrong, which may yet pass: a proxy's pserver may come up.
    kRefused,
  };

  Outcome outcome = Outcome::kUnreachable;
  std::string text;  // Why not, or else the name of the callee's local socket.
  std::unique_ptr<Stream> stream;
  std::string address;          // The one of its host's that was called, as "10.0.0.2:6170".
  bool is_port_closed = false;  // For kUnreachable: the host is up, and has said so.
};

// Any thread may call it. `then` runs in the loop.
void MakeCall(EventLoop& loop, Call call, std::function<void(CallResult result)> then);

}  // namespace blockmap::transport

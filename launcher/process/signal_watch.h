#pragma once

#include <poll.h>

#include <chrono>
#include <csignal>
#include <utility>
#include <vector>

namespace blockmap::launcher {

// While one lives, SIGINT, SIGTERM, SIGHUP, SIGQUIT and SIGUSR1 are noted instead of ending the
// process. Watches of one thread may nest. They work with handlers, not a mask, so other threads
// may be running.
class SignalWatch {
 public:
  SignalWatch();
  SignalWatch(const SignalWatch&) = delete;
  SignalWatch& operator=(const SignalWatch&) = delete;
  ~SignalWatch();

  // Sleeps until a child changes state, one of those signals comes or `most` has passed. Returns
  // the signal, or 0. An event of `descriptors` also ends the sleep.
  int Wait(std::chrono::milliseconds most, std::vector<pollfd> descriptors = {});

  // The first signal but SIGUSR1 that has come since the outermost watch began, or 0.
  static int Interruption();

 private:
  std::vector<std::pair<int, struct sigaction>> replaced_;
  sigset_t mask_{};
};

}  // namespace blockmap::launcher

// The callers that have yet to show who they are. Anyone can call, and each TLS handshake holds up
// to 300 kB, so when there are too many the one that has waited longest is hung up on.
#pragma once

#include <sys/socket.h>

#include <algorithm>
#include <deque>
#include <mutex>

namespace blockmap::transport {

// Any thread may call it.
class Lobby {
 public:
  // Makes room for a job's own processes, which may all call at once.
  void Expect(int64_t peers) {
    const std::lock_guard lock(mutex_);
    capacity_ = kRoomForStrangers + peers;
  }

  void Enter(int socket) {
    const std::lock_guard lock(mutex_);
    sockets_.push_back(socket);
    if (std::ssize(sockets_) <= capacity_) return;
    shutdown(sockets_.front(), SHUT_RDWR);
    sockets_.pop_front();
  }

  // Before the socket is closed or handed on.
  void Leave(int socket) {
    const std::lock_guard lock(mutex_);
    std::erase(sockets_, socket);
  }

 private:
  static constexpr int64_t kRoomForStrangers = 256;

  std::mutex mutex_;
  int64_t capacity_ = kRoomForStrangers;
  std::deque<int> sockets_;
};

}  // namespace blockmap::transport

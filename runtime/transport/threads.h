// A process's I/O threads, and its thread for long tasks.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <thread>

#include "absl/status/status.h"
#include "runtime/transport/event_loop.h"

namespace blockmap::transport {

class Threads {
 public:
  // What an I/O thread's loop keeps open.
  static constexpr int kFilesOfThread = 3;

  // `on_failure` is told when a thread has run out of memory or the like. The thread goes on.
  Threads(int io_threads, bool has_worker,
          const std::function<void(const absl::Status&)>& on_failure);
  ~Threads() { Join(); }

  int io_count() const { return io_count_; }
  EventLoop& io(int index) { return threads_[index].loop; }
  // Each of them in turn.
  EventLoop& NextIo() { return io(static_cast<int>(turn_++ % io_count_)); }
  EventLoop& worker() { return threads_.back().loop; }

  // What has yet to run in the loops never does.
  void Join();

 private:
  struct Thread {
    EventLoop loop{1};
    std::thread thread;
  };

  const int io_count_;
  std::deque<Thread> threads_;
  std::atomic<unsigned> turn_ = 0;
};

}  // namespace blockmap::transport

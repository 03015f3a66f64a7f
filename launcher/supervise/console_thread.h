// Shows a job's progress from a thread of its own, so that a pager or a stopped terminal holds up
// only the showing.
#pragma once

#include <condition_variable>
#include <functional>
#include <future>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "base/event.h"
#include "launcher/process/signal_watch.h"

namespace blockmap::launcher {

class ConsoleThread {
 public:
  // `show` gets the events that have come since its last call. It is called at least ten times a
  // second, even with none, and at the end.
  explicit ConsoleThread(std::function<void(std::span<const Event>)> show);
  // Waits until all is shown. After an interruption, what nobody reads within a second is dropped.
  ~ConsoleThread();

  // Never waits.
  void Add(Event event);

 private:
  void Run();

  const SignalWatch signals_;
  const std::function<void(std::span<const Event>)> show_;
  std::mutex mutex_;
  std::condition_variable news_;
  std::vector<Event> events_;
  bool is_over_ = false;
  std::promise<void> done_;
  std::thread thread_;
};

}  // namespace blockmap::launcher

// Shows a job's progress from a thread of its own, so that a pager or a stopped terminal holds up
// only the showing.
#pragma once

#include <condition_variable>
#include <functional>
#include <future>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "launcher/process/signal_watch.h"

namespace blockmap::launcher {

class Narrator {
 public:
  // `refresh` is called about ten times a second, and at the end.
  Narrator(std::function<void()> refresh, std::function<void(const std::string&)> say);
  // Waits until all is shown. After an interruption, what nobody reads within a second is dropped.
  ~Narrator();

  void Say(const std::string& message);

 private:
  void Run();

  const SignalWatch signals_;
  const std::function<void()> refresh_;
  const std::function<void(const std::string&)> say_;
  std::mutex mutex_;
  std::condition_variable news_;
  std::vector<std::string> messages_;
  bool is_over_ = false;
  std::promise<void> done_;
  std::thread thread_;
};

}  // namespace blockmap::launcher

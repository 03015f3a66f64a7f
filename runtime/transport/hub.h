// Where the threads of a process meet its machine: one lock, the clock, and the links that are
// gone.
#pragma once

#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "runtime/protocol/machine.h"

namespace blockmap::transport {

class Hub;

// A link that the hub keeps alive for as long as the machine knows it.
class HubLink : public protocol::Link, public std::enable_shared_from_this<HubLink> {
 public:
  // From Hub::Open until Hub::Lose. Only then may it pass bytes to the machine.
  bool is_open() const { return self_ != nullptr; }

 private:
  friend class Hub;
  std::shared_ptr<HubLink> self_;
};

class Hub {
 public:
  // `wake_worker` is called, with the lock held, when an event leaves the machine with work.
  Hub(protocol::Machine& machine, std::function<void()> wake_worker);

  // Runs an event with the lock held, and then sends what it left. The lock guards the links too.
  void Call(absl::FunctionRef<void()> event);
  // Likewise for the thread that does the machine's work. Returns whether there is more.
  bool CallAndWork(absl::FunctionRef<void()> event);
  // Checks with the lock held. One thread at a time may wait.
  void WaitUntil(absl::FunctionRef<bool()> condition);
  // Returns whether the condition holds.
  bool WaitFor(std::chrono::milliseconds most, absl::FunctionRef<bool()> condition);

  // The rest is for use within an event.
  protocol::Machine& machine() const { return *machine_; }
  void Open(HubLink& link, std::optional<int> dialed);
  // The machine hears of it when the event is over.
  void Lose(HubLink& link, std::string reason);
  // From here on events run without the machine, which may be destroyed. No link may be open.
  void Detach() { machine_ = nullptr; }

 private:
  // A thread that waits holds the gate, so the worker cannot take the lock twice in a row.
  struct FairLock {
    void lock();
    void unlock() { inner.unlock(); }
    std::mutex gate;
    std::mutex inner;
  };

  // Returns whether the machine has work.
  bool Run(absl::FunctionRef<void()> event, bool is_worker);
  void Settle();

  const std::function<void()> wake_worker_;
  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  FairLock lock_;
  protocol::Machine* machine_;
  std::vector<std::pair<std::shared_ptr<HubLink>, std::string>> lost_;
  const absl::FunctionRef<bool()>* condition_ = nullptr;
  std::condition_variable_any condition_holds_;
};

}  // namespace blockmap::transport

// Gives a node its events from many threads, one at a time.
//
// An event runs on the thread that has it, under one lock, since waking a thread of the node's own
// would take longer than most events do. The lock covers only decisions. What an event leaves to be
// sent, copied or computed is done after it, without the lock.
#pragma once

#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "runtime/connection/node.h"
#include "runtime/transport/threads.h"

namespace blockmap::transport {

class SocketLink;

class Dispatcher {
 public:
  // Both must outlive it.
  Dispatcher(connection::Node& node, Threads& threads) : node_(node), threads_(threads) {}

  // Runs an event, sends what it has left, and starts the tasks that it has made possible.
  void Call(absl::FunctionRef<void()> event);
  // Likewise, but tasks start only if `event` returns true. If not, another event must follow.
  void CallInBatch(absl::FunctionRef<bool()> event);
  // For what only reads or queues frames. An event follows only if there is something to send.
  void CallBriefly(absl::FunctionRef<void()> call);
  // Checks `condition` after each event, under the lock. One thread at a time may wait. Returns
  // whether it holds.
  bool WaitFor(std::optional<std::chrono::milliseconds> timeout,
               absl::FunctionRef<bool()> condition);

  // For a link's own books, which need no event.
  std::unique_lock<std::mutex> Lock();

  // The rest is for use within an event.
  connection::Node& node() const { return node_; }
  void WriteAfterEvent(std::shared_ptr<SocketLink> link) { to_write_.push_back(std::move(link)); }
  void CloseAfterEvent(std::shared_ptr<SocketLink> link) { to_close_.push_back(std::move(link)); }

 private:
  using Links = absl::InlinedVector<std::shared_ptr<SocketLink>, 8>;
  using Tasks = absl::InlinedVector<connection::Task*, 4>;

  // Returns a task for this thread to run, if it may keep one.
  connection::Task* RunEvent(absl::FunctionRef<bool()> event, bool may_keep_task);
  // Moves those that this thread is to write itself to the front, and returns their count.
  static size_t ChooseOwnWrites(Links& links);
  connection::Task* HandOut(const Tasks& tasks, bool may_keep_task);

  connection::Node& node_;
  Threads& threads_;
  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();

  std::mutex mutex_;  // Guards the node, and all below.
  Links to_write_;
  Links to_close_;
  const absl::FunctionRef<bool()>* condition_ = nullptr;
  std::condition_variable condition_holds_;
};

}  // namespace blockmap::transport

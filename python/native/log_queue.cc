// Keeps the client's lines until Python takes them.
//
// The client's threads log while they hold its locks, and a thread that holds the GIL may be
// waiting for those. So logging never takes the GIL: it adds to a queue and wakes a Python thread.
#include <sys/eventfd.h>
#include <unistd.h>

#include <atomic>
#include <mutex>
#include <string>
#include <utility>

#include "base/log.h"
#include "python/native/conversions.h"

namespace blockmap::python {
namespace {

// Past this, Python is not keeping up, and lines go straight to standard error.
constexpr size_t kMaxQueuedBytes = 64 << 20;

struct LogQueue {
  const pid_t process = getpid();
  std::mutex mutex;
  int wake_up = -1;  // An eventfd, or negative while nobody takes lines.
  std::string events;
};

// Never destroyed, since the client may log after the interpreter is gone.
std::atomic<LogQueue*> log_queue = nullptr;

// Null in a forked child, where a thread that no longer exists may hold the parent's mutex.
LogQueue* OwnLogQueue() {
  LogQueue* const queue = log_queue;
  return queue != nullptr && queue->process == getpid() ? queue : nullptr;
}

bool AddToLogQueue(const Event& line) {
  LogQueue* const queue = OwnLogQueue();
  if (queue == nullptr) return false;
  const std::string encoded = EncodeEvent(line);
  const std::lock_guard lock(queue->mutex);
  if (queue->wake_up < 0 || queue->events.size() > kMaxQueuedBytes) return false;
  if (queue->events.empty()) eventfd_write(queue->wake_up, 1);
  queue->events += encoded;
  return true;
}

void SetLogWakeUp(int wake_up) {
  if (OwnLogQueue() == nullptr) log_queue = new LogQueue;
  LogQueue& queue = *log_queue;
  const std::lock_guard lock(queue.mutex);
  queue.wake_up = wake_up;
  SetLogHandler(AddToLogQueue);
}

nb::bytes TakeLogQueue() {
  std::string events;
  if (LogQueue* const queue = OwnLogQueue()) {
    const std::lock_guard lock(queue->mutex);
    events = std::exchange(queue->events, {});
  }
  return nb::bytes(events.data(), events.size());
}

}  // namespace

void AddLogQueue(nb::module_& module) {
  module.def("start_log_queue", SetLogWakeUp);
  module.def("stop_log_queue", [] { SetLogWakeUp(-1); });
  module.def("take_log_queue", TakeLogQueue);
}

}  // namespace blockmap::python

// Lets another thread ask a pserver for its status, while there is a job to tell of.
#pragma once

#include <functional>
#include <mutex>

namespace blockmap {
namespace wire {
class Status;
}  // namespace wire

class StatusBoard {
 public:
  using Source = std::function<void(wire::Status& status)>;

  // It waits for a call of the earlier source. An empty one takes that down.
  void Post(Source source) {
    const std::lock_guard lock(mutex_);
    source_ = std::move(source);
  }

  // False if nothing is posted.
  bool Read(wire::Status& status) const {
    const std::lock_guard lock(mutex_);
    if (source_) source_(status);
    return source_ != nullptr;
  }

 private:
  mutable std::mutex mutex_;
  Source source_;
};

}  // namespace blockmap

#include "runtime/transport/threads.h"

#include <pthread.h>

#include <asio/executor_work_guard.hpp>

#include "runtime/job/background.h"

namespace blockmap::transport {

Threads::Threads(int io_threads, bool has_worker,
                 const std::function<void(const absl::Status&)>& on_failure)
    : io_count_(io_threads), threads_(io_threads + (has_worker ? 1 : 0)) {
  for (int index = 0; index < std::ssize(threads_); ++index) {
    Thread& each = threads_[index];
    // A loop opens its files for its first socket or timer. By then there may be none to spare.
    if (index < io_count_) std::ignore = asio::steady_timer(each.loop);
    each.thread = std::thread([&loop = each.loop, on_failure] {
      const auto guard = asio::make_work_guard(loop);
      const auto run = [&] {
        loop.run();
        return absl::OkStatus();
      };
      for (absl::Status status; !(status = Catching(run)).ok();) on_failure(status);
    });
    pthread_setname_np(each.thread.native_handle(),
                       index < io_count_ ? "blockmap-io" : "blockmap-work");
  }
}

void Threads::Join() {
  for (Thread& each : threads_) each.loop.stop();
  for (Thread& each : threads_) {
    if (each.thread.joinable()) each.thread.join();
  }
}

}  // namespace blockmap::transport

#include "launcher/supervise/console_thread.h"

#include <fcntl.h>
#include <unistd.h>

#include <utility>

#include "base/files.h"

namespace blockmap::launcher {
namespace {

using namespace std::chrono_literals;

// Past this, nobody is reading, and progress is left to the log files.
constexpr size_t kMaxBacklog = 100'000;

void DiscardBlockedStreams() {
  const FileDescriptor nowhere(open("/dev/null", O_WRONLY | O_CLOEXEC));
  for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) {
    pollfd room = {.fd = stream, .events = POLLOUT};
    if (poll(&room, 1, 0) == 0) dup2(nowhere.get(), stream);
  }
}

}  // namespace

ConsoleThread::ConsoleThread(std::function<void(std::span<const Event>)> show)
    : show_(std::move(show)), thread_([this] { Run(); }) {}

ConsoleThread::~ConsoleThread() {
  {
    const std::lock_guard lock(mutex_);
    is_over_ = true;
  }
  news_.notify_one();
  for (const std::future<void> done = done_.get_future();
       done.wait_for(1s) == std::future_status::timeout;) {
    if (SignalWatch::Interruption() == 0) continue;
    DiscardBlockedStreams();
    // After the watch's handler, a write that was waiting starts anew on what is now the stream.
    pthread_kill(thread_.native_handle(), SIGCHLD);
  }
  thread_.join();
}

void ConsoleThread::Add(Event event) {
  const std::lock_guard lock(mutex_);
  if (event.kind == Event::Kind::kProgress && events_.size() >= kMaxBacklog) return;
  events_.push_back(std::move(event));
  news_.notify_one();
}

void ConsoleThread::Run() {
  for (bool is_last = false; !is_last;) {
    std::unique_lock lock(mutex_);
    news_.wait_for(lock, 100ms, [&] { return is_over_ || !events_.empty(); });
    const std::vector<Event> events = std::exchange(events_, {});
    is_last = is_over_;
    lock.unlock();
    show_(events);
  }
  done_.set_value();
}

}  // namespace blockmap::launcher

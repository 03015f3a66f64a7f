#include "launcher/supervise/narrator.h"

#include <fcntl.h>
#include <unistd.h>

#include <utility>

#include "base/files.h"

namespace blockmap::launcher {
namespace {

using namespace std::chrono_literals;

void DiscardBlockedStreams() {
  const FileDescriptor nowhere(open("/dev/null", O_WRONLY | O_CLOEXEC));
  for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) {
    pollfd room = {.fd = stream, .events = POLLOUT};
    if (poll(&room, 1, 0) == 0) dup2(nowhere.get(), stream);
  }
}

}  // namespace

Narrator::Narrator(std::function<void()> refresh, std::function<void(const std::string&)> say)
    : refresh_(std::move(refresh)), say_(std::move(say)), thread_([this] { Run(); }) {}

Narrator::~Narrator() {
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

void Narrator::Say(const std::string& message) {
  const std::lock_guard lock(mutex_);
  messages_.push_back(message);
  news_.notify_one();
}

void Narrator::Run() {
  for (bool is_last = false; !is_last;) {
    std::unique_lock lock(mutex_);
    news_.wait_for(lock, 100ms, [&] { return is_over_ || !messages_.empty(); });
    const std::vector<std::string> messages = std::exchange(messages_, {});
    is_last = is_over_;
    lock.unlock();
    for (const std::string& message : messages) say_(message);
    refresh_();
  }
  done_.set_value();
}

}  // namespace blockmap::launcher

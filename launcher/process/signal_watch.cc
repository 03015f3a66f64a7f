#include "launcher/process/signal_watch.h"

#include <sys/eventfd.h>

#include <atomic>
#include <cerrno>

#include "base/log.h"

namespace blockmap::launcher {
namespace {

// Never closed, since a handler may still be running on another thread.
std::atomic<int> wakeups = -1;
std::atomic<int> first_interruption = 0;
std::atomic<int> interruption = 0;
std::atomic<bool> wants_save = false;
int watches = 0;

void Note(int signal) {
  const int saved = errno;
  if (signal == SIGUSR1) {
    wants_save = true;
  } else if (signal != SIGCHLD) {
    int none = 0;
    first_interruption.compare_exchange_strong(none, signal);
    interruption = signal;
  }
  eventfd_write(wakeups, 1);
  errno = saved;
}

}  // namespace

SignalWatch::SignalWatch() {
  if (wakeups < 0) wakeups = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  CHECK_GE(wakeups, 0);
  if (watches++ == 0) {
    interruption = 0;
    wants_save = false;
  }
  sigset_t watched;
  sigemptyset(&watched);
  for (const int signal : {SIGCHLD, SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1}) {
    struct sigaction action {};
    sigaction(signal, nullptr, &action);
    if (signal == SIGHUP && action.sa_handler == SIG_IGN) continue;  // Under nohup.
    replaced_.emplace_back(signal, action);
    action.sa_handler = Note;
    action.sa_flags = SA_RESTART;
    sigaction(signal, &action, nullptr);
    sigaddset(&watched, signal);
  }
  pthread_sigmask(SIG_UNBLOCK, &watched, &mask_);
}

SignalWatch::~SignalWatch() {
  pthread_sigmask(SIG_SETMASK, &mask_, nullptr);
  for (const auto& [signal, action] : replaced_) sigaction(signal, &action, nullptr);
  if (--watches == 0) first_interruption = 0;
}

int SignalWatch::Interruption() { return first_interruption; }

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): it needs the handlers.
int SignalWatch::Wait(std::chrono::milliseconds most, std::vector<pollfd> descriptors) {
  descriptors.push_back({.fd = wakeups, .events = POLLIN});
  poll(descriptors.data(), descriptors.size(), static_cast<int>(most.count()));
  eventfd_t count = 0;
  eventfd_read(wakeups, &count);
  if (const int signal = interruption.exchange(0)) return signal;
  return wants_save.exchange(false) ? SIGUSR1 : 0;
}

}  // namespace blockmap::launcher

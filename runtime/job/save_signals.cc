#include "runtime/job/save_signals.h"

#include <atomic>
#include <csignal>

namespace blockmap {
namespace {

std::atomic<bool> wants_save = false;
std::atomic<bool> wants_stop = false;
std::atomic<bool> has_been_told_to_stop = false;

}  // namespace

void WatchSaveSignals() {
  struct sigaction action {};
  action.sa_handler = [](int signal) { (signal == SIGTERM ? wants_stop : wants_save) = true; };
  action.sa_flags = SA_RESTART;
  for (const int signal : {SIGUSR1, SIGTERM}) sigaction(signal, &action, nullptr);
}

void StopWatchingSaveSignals() {
  std::signal(SIGUSR1, SIG_IGN);
  std::signal(SIGTERM, SIG_DFL);
  TakeSaveRequest();
  if (has_been_told_to_stop) std::raise(SIGTERM);
}

SaveRequest TakeSaveRequest() {
  if (wants_stop.exchange(false)) {
    has_been_told_to_stop = true;
    return SaveRequest::kSaveAndStop;
  }
  return wants_save.exchange(false) ? SaveRequest::kSave : SaveRequest::kNone;
}

}  // namespace blockmap

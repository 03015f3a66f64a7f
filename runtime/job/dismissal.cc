#include "runtime/job/dismissal.h"

#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <thread>

#include "base/lifeline.h"

namespace blockmap {
namespace {

std::atomic<bool> is_watched = false;
std::atomic<bool> is_dismissed = false;
std::atomic<pid_t> ended_script = 0;

}  // namespace

void WatchDismissal() {
  struct sigaction action {};
  action.sa_handler = [](int /*signal*/) { is_dismissed = true; };
  action.sa_flags = SA_RESTART;
  sigaction(kDismissalSignal, &action, nullptr);
  is_watched = true;
}

bool IsDismissed() { return is_dismissed; }

void DismissWhenScriptEnds() {
  // The script reads the log. A line that it no longer takes must not cut off the last save.
  std::signal(SIGPIPE, SIG_IGN);
  std::thread([script = getppid()] {
    AwaitEndOfScript();
    if (!is_watched) _exit(EXIT_FAILURE);
    is_dismissed = true;
    ended_script = script;
  }).detach();
}

std::optional<pid_t> EndedScript() {
  const pid_t script = ended_script;
  return script == 0 ? std::nullopt : std::optional(script);
}

}  // namespace blockmap

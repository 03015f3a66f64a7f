#include "runtime/job/save_signals.h"

#include <gtest/gtest.h>

#include <csignal>

namespace blockmap {
namespace {

void TakeSignalAndStopWatching(int signal) {
  WatchSaveSignals();
  std::raise(signal);
  TakeSaveRequest();
  StopWatchingSaveSignals();
  std::_Exit(0);
}

// As when it comes during a job's last save, and the script has another job to run.
TEST(SaveSignals, AStopThatWasTakenTooLateToActOnStillEndsTheProcess) {
  EXPECT_EXIT(TakeSignalAndStopWatching(SIGTERM), ::testing::KilledBySignal(SIGTERM), "");
  EXPECT_EXIT(TakeSignalAndStopWatching(SIGUSR1), ::testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace blockmap

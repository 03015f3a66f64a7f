#include <gmock/gmock.h>

#include <csignal>
#include <cstdlib>
#include <utility>

#include "base/log.h"
#include "base/reporter.h"

namespace blockmap::test {
namespace {

class Glog : public ::testing::Test {
 protected:
  ~Glog() override {
    FLAGS_v = v_;
    FLAGS_minloglevel = min_level_;
  }

  // Without the times.
  static std::string Captured() {
    std::string text = ::testing::internal::GetCapturedStderr();
    constexpr size_t kTimeBytes = 25;
    for (size_t at = 0; at < text.size(); at = text.find('\n', at) + 1) text.erase(at, kTimeBytes);
    return text;
  }

  const int v_ = std::exchange(FLAGS_v, 0);
  const int min_level_ = std::exchange(FLAGS_minloglevel, 0);
};

TEST_F(Glog, MinLogLevelSparesTheLinesThatToolsRead) {
  const auto logged = [](int level) {
    FLAGS_minloglevel = level;
    ::testing::internal::CaptureStderr();
    const auto reporter = MakeProcessReporter("pserver 1");
    reporter->Info("i");
    reporter->Warning("w");
    Log(Event::Kind::kProgress, "pserver 1", "p");
    Log(Event::Kind::kBlockMap, "pserver 1", "b");
    return Captured();
  };
  EXPECT_EQ(logged(0), "pserver 1: i\npserver 1: warning: w\npserver 1: p\npserver 1: b\n");
  EXPECT_EQ(logged(1), "pserver 1: warning: w\npserver 1: p\npserver 1: b\n");
  EXPECT_EQ(logged(3), "pserver 1: p\npserver 1: b\n");
}

TEST_F(Glog, VlogHasTheRoleAndOurFormatThoughGlogIsNotInitialised) {
  MakeProcessReporter("trainer 7");
  FLAGS_v = 1;
  int evaluations = 0;
  ::testing::internal::CaptureStderr();
  VLOG(1) << "shown " << ++evaluations;
  VLOG(2) << "hidden " << ++evaluations;
  EXPECT_THAT(Captured(), ::testing::MatchesRegex("trainer 7: glog_test.cc:[0-9]+\\] shown 1\n"));
  EXPECT_EQ(evaluations, 1);
  EXPECT_FALSE(google::IsGoogleLoggingInitialized());
}

TEST_F(Glog, AFailedCheckShowsItsValuesAndAStackTrace) {
  const auto fail = [] {
    InitProcessLogging("pserver 2");
    CHECK_EQ(1 + 1, 3);
  };
  EXPECT_EXIT(fail(), ::testing::KilledBySignal(SIGABRT),
              "^[-0-9T:.]+Z pserver 2: error: glog_test.cc:[0-9]+\\] Check failed: 1 \\+ 1 == 3 "
              "\\(2 vs. 3\\) *\n\\*\\*\\* Check failure stack trace");
}

TEST_F(Glog, SigtermKeepsItsHandler) {
  const auto terminate = [] {
    std::signal(SIGTERM, [](int /*signal*/) { std::_Exit(7); });
    InitProcessLogging("pserver 2");
    std::raise(SIGTERM);
  };
  EXPECT_EXIT(terminate(), ::testing::ExitedWithCode(7), "^$");
}

}  // namespace
}  // namespace blockmap::test

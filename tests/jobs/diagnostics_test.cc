// What real jobs tell their supervisor and their user when something is wrong.
#include <csignal>

#include "base/files.h"
#include "tests/support/launched_job.h"

namespace blockmap::test {
namespace {

using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using ::testing::Not;

using Diagnostics = LaunchedJob;

TEST_F(Diagnostics, ACrashLeavesAStackTraceAndKeepsItsSignal) {
  const std::unique_ptr<Process> train = StartEndlessTraining();
  ASSERT_EQ(kill(ChildrenOf(train->pid()).at(1), SIGSEGV), 0);
  const auto has_trace = AllOf(HasSubstr("*** SIGSEGV"), HasSubstr("blockmap::RunPserver"));
  EXPECT_THAT(train->Wait().err, AllOf(HasSubstr("pserver 1 was killed by SIGSEGV"), has_trace));
  EXPECT_THAT(RunFile("log/serverlog.1"), has_trace);
}

TEST_F(Diagnostics, VerbosityIsOffByDefaultAndReachesEveryProcess) {
  const Words command = Script("echo \"[$GLOG_v $GLOG_vmodule]\"");
  const auto is_verbose = ContainsRegex("Z launch: supervisor.cc:[0-9]+\\] starting trainer 1\n");
  FlagValues flags = {{"--pserver-command", "true"}};
  EXPECT_THAT(Launch(command, flags).err, Not(is_verbose));
  EXPECT_THAT(Process(LaunchWords(command, flags), {"GLOG_v=1"}).Wait().err, is_verbose);
  EXPECT_THAT(Process(LaunchWords(command, flags), {"GLOG_vmodule=sup*=1"}).Wait().err, is_verbose);
  flags["--vmodule"] = "other=2,supervisor=1";
  EXPECT_THAT(Launch(command, flags).err, is_verbose);
  flags["--vmodule"] = "other=2";
  EXPECT_THAT(Launch(command, flags).err, Not(is_verbose));
  flags["--v"] = "1";
  const Outcome outcome = Launch(command, flags);
  EXPECT_THAT(outcome.err, is_verbose);
  EXPECT_EQ(outcome.out, "[1 other=2]\n");
  // These are the variables that another machine gets.
  flags["--dry-run"] = kOn;
  EXPECT_THAT(Launch(command, flags).out, HasSubstr("GLOG_v=1 GLOG_vmodule=other=2"));
}

TEST_F(Diagnostics, AMalformedVmoduleIsRefused) {
  const Outcome outcome = RunBlockmap({"verify", run_, "--vmodule", "a=1,server"});
  EXPECT_EQ(outcome.status, 2);
  EXPECT_THAT(outcome.err, HasSubstr("--vmodule: 'server' is not FILE=LEVEL"));
}

TEST_F(Diagnostics, GlogWritesNoFileAndNoSecondCopy) {
  const ScratchFolder folder;
  const Outcome outcome =
      Process(LaunchWords({"true"}, {{"--pserver-command", "true"}, {"--v", "1"}}),
              {"GLOG_log_dir=" + folder.path().string(), "GLOG_alsologtostderr=1"})
          .Wait();
  EXPECT_THAT(outcome.err,
              AllOf(HasSubstr("] starting trainer 1"), Not(ContainsRegex("I[0-9]{8}"))));
  EXPECT_TRUE(std::filesystem::is_empty(folder.path()));
}

TEST_F(Diagnostics, ALongErrorIsNotCut) {
  const std::string name(100'000, 'x');
  const Outcome outcome = Process({"verify", name}, {"GLOG_minloglevel=3"}).Wait();
  EXPECT_EQ(outcome.status, 2);
  EXPECT_NE(outcome.err.find(name + "'"), std::string::npos);
}

TEST_F(Diagnostics, AJobIsSupervisedAndMeasuredAlikeUnderMinLogLevel) {
  const Outcome outcome = Process(TrainWords(), {"GLOG_minloglevel=3"}).Wait();
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.err, HasSubstr("trainer 0: step: 11/11"));
  for (const char* log : {"log/serverlog.0", "log/workerlog.1"}) {
    EXPECT_THAT(RunFile(log), AllOf(HasSubstr("block map: {"), HasSubstr("ips: "),
                                    Not(HasSubstr("every trainer has"))));
  }
}

TEST_F(Diagnostics, AWrapperMayGiveTheEventsNumberToAFileOfItsOwn) {
  Words command = {"bash", "-c", R"(eval "exec ${BLOCKMAP_EVENTS%%:*}>>$0/mine"; exec "$@")",
                   scratch_.path()};
  for (const std::string& word : Trainer()) command.push_back(word);
  const Outcome outcome = Launch(command);
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_EQ(ReadFile(scratch_ / "mine").value(), "");
}

}  // namespace
}  // namespace blockmap::test

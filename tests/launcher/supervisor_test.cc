#include "launcher/supervise/supervisor.h"

#include <gmock/gmock.h>

#include <csignal>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/files.h"
#include "launcher/supervise/log_files.h"
#include "tests/support/process.h"
#include "tests/support/refusal.h"

namespace blockmap::launcher {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using namespace std::chrono_literals;

class Supervisor : public ::testing::Test {
 protected:
  // The scripts find the scratch folder in $0.
  JobEnd RunScripts(const std::vector<std::string>& scripts, const Supervision& supervision) {
    std::vector<Command> commands;
    for (const std::string& script : scripts) {
      const std::string name = absl::StrCat("p", commands.size());
      commands.push_back({name, {"/bin/sh", "-c", script, scratch_.path()}, scratch_ / name});
    }
    return Supervise(commands, supervision).value();
  }
  std::string Text(const std::string& name) const { return ReadFile(scratch_ / name).value_or(""); }

  test::ScratchFolder scratch_;
};

TEST_F(Supervisor, PassesArgumentsByteForByteAndLogsBothStreams) {
  const std::string odd = "a b,'c\"$(false)\n*";
  const std::vector<Command> commands = {
      {"p0", {"/bin/sh", "-c", R"(printf %s "$0"; echo ! >&2)", odd}, scratch_ / "p0"}};
  EXPECT_EQ(Supervise(commands, {}).value().exit_status, 0);
  EXPECT_EQ(Text("p0"), odd + "!\n");
}

TEST_F(Supervisor, NamesACommandThatCannotStart) {
  const std::vector<Command> commands = {{"p0", {"/bin/sleep", "1000"}, scratch_ / "p0"},
                                         {"p1", {scratch_ / "absent"}, scratch_ / "p1"}};
  EXPECT_THAT(test::Refusal(Supervise(commands, {})), HasSubstr("p1: cannot run"));
}

TEST_F(Supervisor, GivesTheFailureAndEndsEvenThoseThatIgnoreSigterm) {
  const JobEnd end = RunScripts(
      {"trap '' TERM; touch $0/ready; sleep 1000",
       "until [ -e $0/ready ]; do sleep 0.01; done; seq 20; echo 'block map: {}'; exit 7"},
      {.rules = {.grace = 10ms}});
  EXPECT_EQ(end.exit_status, 7);
  EXPECT_EQ(end.cause, "p1 exited with status 7");
  EXPECT_THAT(end.log_end, ElementsAre("11", "12", "13", "14", "15", "16", "17", "18", "19", "20"));
  EXPECT_THAT(Text("p0"), HasSubstr("ended this process because p1 exited with status 7"));
}

TEST_F(Supervisor, TakesEventsFromBehindAWrapperAndFollowsThemToTheCause) {
  const std::string report = EncodeEvent({Event::Kind::kFailed, "p0", "why", "p1"});
  ASSERT_TRUE(WriteFile(scratch_ / "report", "not an event\n" + report).ok());
  std::vector<std::string> messages;
  const JobEnd end = RunScripts(
      {R"(exec 3>/dev/null 9>/dev/null; bash -c 'cat $0/report >&${BLOCKMAP_EVENTS%%:*}' $0
          echo $$ >$0/pid; exit 4)",
       "echo mine; until [ -s $0/pid ] && [ ! -e /proc/$(cat $0/pid) ]; do sleep 0.01; done; exit "
       "3"},
      {.rules = {.grace = 1h}, .on_event = [&](const Command& command, const Event& event) {
         messages.push_back(command.name + " " + event.message);
       }});
  EXPECT_THAT(messages, ElementsAre("p0 why"));
  EXPECT_EQ(end.cause, "p1 exited with status 3");
  EXPECT_THAT(end.log_end, ElementsAre("mine"));
}

TEST_F(Supervisor, AProcessThatStaysStoppedFailsThoughNoPeerNotices) {
  EXPECT_EQ(RunScripts({"true", "kill -STOP $$"}, {.rules = {.stop_timeout = 10ms}}).cause,
            "p1 was stopped by a signal");
}

TEST_F(Supervisor, AProcessMayStopForAWhile) {
  const std::string wake = R"sh(until grep -qs ') T' /proc/$(cat $0/pid)/stat; do sleep 0.01; done
                                sleep 0.2; kill -CONT $(cat $0/pid))sh";
  EXPECT_EQ(RunScripts({"echo $$ >$0/pid; kill -STOP $$", wake}, {.rules = {.stop_timeout = 1h}})
                .exit_status,
            0);
}

TEST_F(Supervisor, AnInterruptionEndsTheJob) {
  const JobEnd end = RunScripts({"kill -TERM $PPID; sleep 1000"}, {});
  EXPECT_EQ(end.interruption, SIGTERM);
  EXPECT_EQ(end.cause, "the job was ended by SIGTERM");
}

TEST_F(Supervisor, OnlyASecondSignalThatIsMeantEndsASave) {
  const auto saves_despite = [&](const std::string& signals) {
    std::filesystem::remove(scratch_ / "p0");
    RunScripts({"trap '" + signals + "; sleep 0.3; echo saved; exit' TERM; kill -TERM $PPID\n" +
                "while :; do sleep 0.01; done"},
               {.saves = [] { return true; }});
    return absl::StrContains(Text("p0"), "saved\n");
  };
  EXPECT_TRUE(saves_despite("kill -TERM $PPID; sleep 1.1; kill -HUP $PPID"));
  EXPECT_FALSE(saves_despite("sleep 1.1; kill -INT $PPID; sleep 1000"));
  EXPECT_FALSE(saves_despite("kill -QUIT $PPID; sleep 1000"));
}

TEST_F(Supervisor, ACommandBehindAWrapperHasItsGraceAndNoMore) {
  const auto wrapped = [](const std::string& on_term) {
    return "(trap '" + on_term + "' TERM; kill -TERM $PPID; while :; do sleep 0.01; done); true";
  };
  RunScripts({wrapped("sleep 0.2; echo saved; exit")}, {.rules = {.grace = 1h}});
  EXPECT_THAT(Text("p0"), HasSubstr("saved\n"));
  EXPECT_EQ(RunScripts({wrapped("")}, {.rules = {.grace = 50ms}}).interruption, SIGTERM);
}

TEST_F(Supervisor, AScriptCannotEmptyItsLogOrOverfillItsPipe) {
  const std::vector<Command> commands = {
      {.name = "p0",
       .arguments = {"/bin/sh", "-c", "echo one; head -c 3000000 /dev/zero; echo two >/dev/stderr"},
       .log = scratch_ / "p0",
       .is_ours = false}};
  EXPECT_EQ(Supervise(commands, {}).value().exit_status, 0);
  EXPECT_TRUE(Text("p0") == "one\n" + std::string(3'000'000, '\0') + "two\n");
}

TEST_F(Supervisor, WhatAProcessStartedEndsWithIt) {
  EXPECT_EQ(RunScripts({"sleep 1000 & printf $!"}, {}).exit_status, 0);
  EXPECT_TRUE(test::Eventually([&] {
    return absl::StrContains(ReadFile("/proc/" + Text("p0") + "/stat").value_or(") Z"), ") Z");
  }));
}

TEST(LineFollower, GivesEachLineOnceAndOnlyWhole) {
  const test::ScratchFolder scratch;
  LineFollower follower(scratch / "log");
  EXPECT_THAT(follower.NewLines(), ElementsAre());
  ASSERT_TRUE(WriteFile(scratch / "log", "one\ntw").ok());
  EXPECT_THAT(follower.NewLines(), ElementsAre("one"));
  ASSERT_TRUE(WriteFile(scratch / "log", "one\ntwo\n").ok());
  EXPECT_THAT(follower.NewLines(), ElementsAre("two"));
}

TEST(Restarts, OneThatComesBackTooLateMakesTheWholeJobStartAgain) {
  const test::ScratchFolder scratch;
  // The second is killed, then fails after the first has succeeded, and then succeeds.
  const std::vector<Command> commands = {
      {"server",
       {"/bin/sh", "-c", "echo >>$0/servers; until [ -e $0/2 ]; do sleep 0.01; done",
        scratch.path()},
       scratch / "log"},
      {"trainer",
       {"/bin/sh", "-c", "mkdir $0/1 && kill -KILL $$; mkdir $0/2 && exit 1; exit 0",
        scratch.path()},
       scratch / "log",
       /*can_return=*/true}};
  const JobEnd end = Supervise(commands, {.rules = {.grace = 30s, .max_restarts = 1}}).value();
  EXPECT_EQ(end.exit_status, 0) << end.cause;
  EXPECT_EQ(ReadFile(scratch / "servers").value(), "\n\n");
}

}  // namespace
}  // namespace blockmap::launcher

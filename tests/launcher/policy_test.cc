// The supervisor's rules, without processes or clocks.
#include "launcher/supervise/policy.h"

#include <gmock/gmock.h>

#include <csignal>

#include "absl/strings/str_cat.h"
#include "tests/launcher/policy_driver.h"

namespace blockmap::launcher {
namespace {

// Process 0 is the pserver, and 1 and 2 are trainers.
class PolicyJob : public PolicyDriver {
 public:
  struct Layout {
    bool has_our_pserver = true;
    bool has_our_trainers = false;
    bool is_async = false;
    bool dismisses = false;
  };

  explicit PolicyJob(const SupervisionRules& rules) : PolicyJob(rules, Layout()) {}
  PolicyJob(const SupervisionRules& rules, Layout layout, const JobEnd& earlier = {})
      : PolicyDriver(Commands(layout), rules, earlier) {}

  // "<exit status>: <cause>", once all that are left have exited with `status`.
  std::string End(int status = 1) {
    for (int process = 0; process < 3; ++process) {
      if (states()[process].is_alive) Exits(process, status);
    }
    EXPECT_TRUE(policy().IsOver());
    return absl::StrCat(outcome().end.exit_status, ": ", outcome().end.cause);
  }

 private:
  static std::vector<Command> Commands(Layout layout) {
    Command trainer = {.can_return = layout.is_async, .is_ours = layout.has_our_trainers};
    std::vector<Command> commands = {
        {.is_ours = layout.has_our_pserver, .is_dismissible = layout.dismisses}, trainer, trainer};
    for (int process = 0; process < 3; ++process) commands[process].name = Name(process);
    return commands;
  }
  static std::string Name(int process) {
    return process == 0 ? "pserver 0" : absl::StrCat("trainer ", process - 1);
  }
};

const SupervisionRules kNoRestarts;  // With a grace of 2 s, and a stop timeout of 20 s.
const SupervisionRules kOneRestart = {.max_restarts = 1};

TEST(PolicyEnd, AJobWhoseProcessesSucceedNeedsNoAction) {
  PolicyJob job(kNoRestarts);
  EXPECT_EQ(job.After(3'600'000), "");
  EXPECT_FALSE(job.policy().IsOver());
  EXPECT_EQ(job.End(0), "0: ");
  EXPECT_EQ(job.outcome().culprit, std::nullopt);
}

TEST(PolicyEnd, AfterAFailureComeGraceSigtermGraceAndSigkill) {
  PolicyJob job(kOneRestart);
  EXPECT_EQ(job.Exits(1, 7), "");
  EXPECT_EQ(job.After(1999), "");
  EXPECT_EQ(job.After(1), "SIGTERM 0, SIGTERM 2");
  EXPECT_EQ(job.Dies(0, SIGTERM), "");
  EXPECT_EQ(job.After(1999), "");
  EXPECT_EQ(job.After(1), "SIGKILL 2");
  job.Dies(2, SIGKILL);
  EXPECT_EQ(job.End(), "7: trainer 0 exited with status 7");
  EXPECT_EQ(job.outcome().ended_by_supervisor, (std::vector{0, 2}));
  EXPECT_FALSE(job.outcome().wants_restart);
}

TEST(PolicyEnd, TooMuchMemoryEndsAllAtOnce) {
  PolicyJob job({.max_bytes = 1000, .max_restarts = 1});
  EXPECT_EQ(job.Becomes(2, {.peak_bytes = 1000}), "");
  EXPECT_EQ(job.Becomes(2, {.peak_bytes = 1001}), "SIGKILL 0, SIGKILL 1, SIGKILL 2");
  EXPECT_THAT(job.End(), ::testing::MatchesRegex("1: trainer 1 used .*--max-memory allows"));
  EXPECT_TRUE(job.outcome().end.is_out_of_memory);
  EXPECT_EQ(job.outcome().end.peak_bytes.at("trainer 1"), 1001);
  EXPECT_FALSE(job.outcome().wants_restart);
}

TEST(PolicyEnd, OurPserversAreDismissedOnceAndMayTakeAnyTimeToSave) {
  PolicyJob job(kNoRestarts, {.dismisses = true});
  EXPECT_EQ(job.Exits(1, 0), "");
  EXPECT_EQ(job.Exits(2, 0), "SIGUSR2 0");
  EXPECT_EQ(job.After(3'600'000), "");
  EXPECT_EQ(job.Dies(0, SIGUSR2), "'no trainer has used the pservers'");
  EXPECT_EQ(job.End(), "0: ");
}

TEST(PolicyEnd, AUsersPserverGetsSigtermOneGraceAfterTheTrainers) {
  PolicyJob job(kNoRestarts, {.has_our_pserver = false, .dismisses = true});
  job.Exits(1, 0);
  EXPECT_EQ(job.Exits(2, 0), "");
  EXPECT_EQ(job.After(2000), "SIGTERM 0");
  job.Dies(0, SIGTERM);
  EXPECT_EQ(job.End(), "0: ");
}

TEST(PolicyEnd, AnEarlySuccessIsPointedOutOnceUnlessAllHaveJoined) {
  for (const bool have_joined : {false, true}) {
    PolicyJob job(kNoRestarts);
    EXPECT_EQ(job.Exits(2, 0), "");
    EXPECT_EQ(job.After(999), "");
    if (have_joined) job.Sends(0, Event::Kind::kAllTrainersJoined);
    EXPECT_EQ(job.After(1).starts_with("'trainer 1 has exited with status 0, but"), !have_joined);
    EXPECT_EQ(job.After(1000), "");
  }
}

TEST(PolicyBlame, TheMoreSevereOfTwoFailuresCountsInEitherOrder) {
  struct Case {
    int process;
    ProcessState state;
    std::string end;
  };
  const std::vector<Case> ascending = {
      {0, {.is_alive = false, .exit_status = 1}, "1: pserver 0 exited with status 1"},
      {1, {.is_alive = false, .exit_status = 2}, "2: trainer 0 exited with status 2"},
      {2, {.is_alive = false, .fatal_signal = SIGSEGV}, "139: trainer 1 was killed by SIGSEGV"},
      {1, {.is_alive = false, .host_loss = "gone"}, "1: trainer 0 was lost: gone"},
      {0, {.is_alive = false, .exit_status = 2}, "2: pserver 0 exited with status 2"}};
  for (size_t first = 0; first < ascending.size(); ++first) {
    for (size_t second = 0; second < ascending.size(); ++second) {
      if (ascending[first].process == ascending[second].process) continue;
      PolicyJob job(kNoRestarts);
      for (const size_t n : {first, second}) job.Becomes(ascending[n].process, ascending[n].state);
      EXPECT_EQ(job.End(0), ascending[std::max(first, second)].end);
    }
  }
}

TEST(PolicyBlame, OfEqualFailuresThatAreSeenTogetherTheEarlierCounts) {
  PolicyJob job(kNoRestarts);
  job.states()[1] = {.is_alive = false, .exit_status = 3, .end_microseconds = 20};
  job.Becomes(2, {.is_alive = false, .exit_status = 4, .end_microseconds = 10});
  EXPECT_EQ(job.End(), "4: trainer 1 exited with status 4");
}

TEST(PolicyBlame, AKillCountsOnlyWithinASecondOfTheFirstFailure) {
  for (const int delay : {1000, 1001}) {
    PolicyJob job(kOneRestart);
    job.Exits(1, 3);
    job.After(delay);
    job.Dies(2, SIGKILL);
    EXPECT_EQ(job.End(), delay == 1000 ? "137: trainer 1 was killed by SIGKILL"
                                       : "3: trainer 0 exited with status 3");
    EXPECT_EQ(job.outcome().wants_restart, delay == 1000);
  }
}

TEST(PolicyBlame, AProcessFailsByStayingStopped) {
  PolicyJob job(kNoRestarts);
  job.Becomes(1, {.is_stopped = true});
  job.After(19'999);
  job.Becomes(1, {});
  job.Becomes(1, {.is_stopped = true});
  job.After(19'999);
  EXPECT_TRUE(job.policy().is_running());
  job.After(1);
  EXPECT_EQ(job.End(), "1: trainer 0 was stopped by a signal");
}

TEST(PolicyBlame, AStoppedProcessIsAtFaultWhenItsPeersGiveUpFirst) {
  PolicyJob job(kNoRestarts);
  job.Becomes(2, {.is_stopped = true});
  job.Exits(0, 1);
  EXPECT_EQ(job.Exits(1, 1), "SIGTERM 2");
  EXPECT_EQ(job.End(), "1: trainer 1 was stopped by a signal");
}

// Trainer 1 fails, and trainer 0, which is told so, is the first to exit.
PolicyJob JobWithAQuickVictim() {
  PolicyJob job(kNoRestarts);
  job.Reports(2, "");
  job.Reports(0, "trainer 1");
  job.Reports(1, "trainer 1");
  job.Exits(1, 4);
  job.Exits(0, 1);
  return job;
}

TEST(PolicyReports, LeadFromTheVictimToTheCause) {
  EXPECT_EQ(JobWithAQuickVictim().End(3), "3: trainer 1 exited with status 3");
  EXPECT_EQ(JobWithAQuickVictim().End(0), "4: trainer 1 failed");
  PolicyJob aborting = JobWithAQuickVictim();
  aborting.Dies(2, SIGABRT);
  EXPECT_EQ(aborting.End(), "134: trainer 1 was killed by SIGABRT");
  PolicyJob slow = JobWithAQuickVictim();
  EXPECT_EQ(slow.After(2000), "SIGTERM 2");
  EXPECT_EQ(slow.End(143), "4: trainer 1 failed");
  EXPECT_EQ(slow.outcome().culprit, 2);
}

TEST(PolicyReports, AProcessWithAReasonOfItsOwnStaysTheCause) {
  for (const bool reports : {false, true}) {
    PolicyJob job(kNoRestarts);
    job.Sends(1, Event::Kind::kStarted);
    job.Sends(0, Event::Kind::kAllTrainersJoined);
    job.Reports(0, "trainer 1");
    if (reports) job.Reports(1, "");
    job.Exits(1, 4);
    EXPECT_EQ(job.End(), "4: trainer 0 exited with status 4");
  }
}

TEST(PolicyReports, ThePserverSpeaksForATrainerThatJoinedWithoutItsDescriptor) {
  for (const bool has_joined : {false, true}) {
    PolicyJob job(kNoRestarts);
    if (has_joined) job.Sends(0, Event::Kind::kAllTrainersJoined);
    job.Reports(0, "trainer 1");
    job.Exits(1, 4);
    EXPECT_EQ(job.End(3), has_joined ? "3: trainer 1 exited with status 3"
                                     : "4: trainer 0 exited with status 4");
  }
}

TEST(PolicyReports, AHungTrainerIsNamedWithWhatItsPeersSay) {
  PolicyJob job(kNoRestarts);
  for (const int process : {0, 1, 2}) job.Reports(process, "trainer 1", "step 5 timed out");
  job.Exits(0, 1);
  job.Exits(1, 1);
  job.After(2000);
  job.Dies(2, SIGTERM);
  EXPECT_EQ(job.End(), "1: trainer 1 failed: step 5 timed out");
}

TEST(PolicyReports, AreFollowedThroughAProcessThatVanishedForAnothersFault) {
  PolicyJob job(kNoRestarts);
  job.Reports(1, "pserver 0");
  job.Reports(0, "trainer 1");
  job.Exits(1, 4);
  EXPECT_EQ(job.End(3), "3: trainer 1 exited with status 3");
}

TEST(PolicyReports, CountForNothingInACircleOrAboutAnotherLaunchersProcess) {
  for (const char* culprit : {"pserver 0", "pserver 9"}) {
    PolicyJob job(kNoRestarts);
    job.Reports(1, culprit);
    job.Reports(0, "trainer 0");
    job.Exits(1, 4);
    EXPECT_EQ(job.End(), "4: trainer 0 exited with status 4");
  }
}

TEST(PolicyReports, CountOnlyFromTheProcessThatTheyAreAbout) {
  PolicyJob job(kNoRestarts);
  job.policy().OnEvent(2, {Event::Kind::kFailed, "trainer 0", "of another job", "pserver 0"});
  job.Exits(1, 4);
  EXPECT_EQ(job.End(), "4: trainer 0 exited with status 4");
}

TEST(PolicyReports, DoNotOutweighAKill) {
  PolicyJob job(kNoRestarts);
  job.Reports(1, "trainer 1");
  job.Dies(1, SIGKILL);
  EXPECT_EQ(job.End(), "137: trainer 0 was killed by SIGKILL");
}

TEST(PolicyRestarts, OnlyKillsAndLostHostsRestartTheJob) {
  const auto restarts = [](int process, ProcessState state, int64_t earlier = 0) {
    PolicyJob job(kOneRestart, {}, {.restarts = earlier});
    state.is_alive = false;
    const bool kills_the_rest = job.Becomes(process, state).starts_with("SIGKILL");
    job.End();
    EXPECT_EQ(kills_the_rest, job.outcome().wants_restart);
    EXPECT_EQ(job.outcome().end.has_lost_a_host, !state.host_loss.empty());
    return job.outcome().wants_restart;
  };
  EXPECT_TRUE(restarts(1, {.fatal_signal = SIGKILL}));
  EXPECT_TRUE(restarts(1, {.exit_status = 137})) << "as a wrapper reports a kill";
  EXPECT_TRUE(restarts(0, {.fatal_signal = SIGABRT}));
  EXPECT_TRUE(restarts(1, {.host_loss = "gone"}));
  EXPECT_FALSE(restarts(1, {.fatal_signal = SIGABRT})) << "as a user's program reports an error";
  EXPECT_FALSE(restarts(1, {.exit_status = 1}));
  EXPECT_FALSE(restarts(1, {.fatal_signal = SIGKILL}, /*earlier=*/1));
}

TEST(PolicyRestarts, NoneFollowsBadInputOrAnInterruption) {
  PolicyJob refused(kOneRestart);
  refused.Exits(0, 2);
  refused.Dies(1, SIGKILL);
  EXPECT_EQ(refused.End(), "2: pserver 0 exited with status 2");
  EXPECT_FALSE(refused.outcome().wants_restart);

  PolicyJob interrupted(kOneRestart);
  interrupted.Dies(1, SIGKILL);
  interrupted.Gets(SIGINT);
  EXPECT_EQ(interrupted.End(), "137: trainer 0 was killed by SIGKILL");
  EXPECT_FALSE(interrupted.outcome().wants_restart);
}

TEST(PolicyRestarts, AnAsyncTrainerIsRestartedAloneWhileRestartsAreLeft) {
  PolicyJob job({.max_restarts = 2}, {.is_async = true});
  EXPECT_EQ(job.Dies(2, SIGKILL),
            "'trainer 1 was killed by SIGKILL; starting it again', restart 2");
  job.Becomes(1, {.is_stopped = true});
  EXPECT_EQ(job.After(20'000), "'trainer 0 was stopped by a signal; starting it again', restart 1");
  EXPECT_EQ(job.After(20'000), "");
  EXPECT_EQ(job.Dies(2, SIGKILL), "");
  EXPECT_EQ(job.End(), "137: trainer 1 was killed by SIGKILL");
  EXPECT_EQ(job.outcome().end.restarts, 2);
}

TEST(PolicyRestarts, ASuccessorIsNotJudgedByItsPredecessorsReport) {
  PolicyJob job(kOneRestart, {.is_async = true});
  job.Reports(1, "pserver 0");
  job.Dies(1, SIGKILL);
  job.Exits(1, 4);
  job.Exits(0, 1);
  EXPECT_EQ(job.End(), "4: trainer 0 exited with status 4");
}

TEST(PolicyRestarts, OneThatComesBackTooLateHandsItsRestartToTheJob) {
  for (const int status : {0, 1, 2}) {
    PolicyJob job(kOneRestart, {.has_our_trainers = true, .is_async = true});
    job.Dies(2, SIGKILL);
    job.Exits(1, 0);
    job.Exits(0, 0);
    if (status == 0) {
      EXPECT_EQ(job.After(2000), "SIGKILL 2");
    }
    EXPECT_EQ(job.End(status), "1: trainer 1 came back too late");
    EXPECT_EQ(job.outcome().end.restarts, 0);
    EXPECT_TRUE(job.outcome().wants_restart);
  }
}

TEST(PolicySignals, UsersCommandsGetTheSignalAndOursGetSigterm) {
  PolicyJob job(kNoRestarts);
  EXPECT_EQ(job.Gets(SIGINT), "SIGTERM 0, SIGINT 1, SIGINT 2");
  job.Becomes(1, {.is_alive = false, .host_loss = "its agent got the signal too"});
  EXPECT_EQ(job.After(2000), "SIGKILL 0, SIGKILL 2");
  EXPECT_EQ(job.End(), "130: the job was ended by SIGINT");
  EXPECT_EQ(job.outcome().end.interruption, SIGINT);
}

TEST(PolicySignals, ASaveTakesAsLongAsItNeedsAndKeepsTheUsersTrainers) {
  PolicyJob job(kNoRestarts);
  EXPECT_THAT(job.Gets(SIGTERM, /*saves=*/true), ::testing::StartsWith("SIGTERM 0, 'saving a"));
  EXPECT_EQ(job.After(3'600'000), "");
  EXPECT_EQ(job.Exits(0, 1), "SIGTERM 1, SIGTERM 2");
  EXPECT_EQ(job.After(2000), "SIGKILL 1, SIGKILL 2");
  EXPECT_EQ(job.End(), "143: the job was ended by SIGTERM");
}

TEST(PolicySignals, OnlyASecondSignalThatIsMeantEndsASave) {
  const auto second = [](int delay, int signal) {
    PolicyJob job(kNoRestarts);
    job.Gets(SIGTERM, /*saves=*/true);
    job.After(delay);
    return job.Gets(signal, /*saves=*/true);
  };
  EXPECT_EQ(second(999, SIGTERM), "");
  EXPECT_EQ(second(5000, SIGHUP), "");
  EXPECT_EQ(second(1000, SIGINT), "SIGKILL 0, SIGKILL 1, SIGKILL 2");
  EXPECT_EQ(second(0, SIGQUIT), "SIGKILL 0, SIGKILL 1, SIGKILL 2");
}

TEST(PolicySignals, Sigusr1SavesOrIsPassedOn) {
  EXPECT_EQ(PolicyJob(kNoRestarts).Gets(SIGUSR1, /*saves=*/true), "SIGUSR1 0");
  EXPECT_EQ(PolicyJob(kNoRestarts).Gets(SIGUSR1), "SIGUSR1 0, SIGUSR1 1, SIGUSR1 2");
  EXPECT_THAT(PolicyJob(kNoRestarts, {.has_our_trainers = true}).Gets(SIGUSR1),
              ::testing::StartsWith("'SIGUSR1 is ignored"));
  PolicyJob job({.stops_on_usr1 = true});
  EXPECT_THAT(job.Gets(SIGUSR1, /*saves=*/true), ::testing::StartsWith("SIGTERM 0, 'saving a"));
  job.After(5000);
  EXPECT_EQ(job.Gets(SIGUSR1, /*saves=*/true), "");
  EXPECT_EQ(job.Exits(0, 1), "SIGTERM 1, SIGTERM 2");
  EXPECT_EQ(job.End(), "138: the job was ended by SIGUSR1");
}

}  // namespace
}  // namespace blockmap::launcher

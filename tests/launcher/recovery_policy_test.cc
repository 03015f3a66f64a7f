// The supervisor's rules for jobs that get over a loss by themselves, without processes or clocks.
#include <gmock/gmock.h>

#include <csignal>

#include "absl/strings/str_cat.h"
#include "tests/launcher/policy_driver.h"

namespace blockmap::launcher {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

// Processes 0 to 2 are pservers, and 3 and 4 trainers.
class ResilientJob : public PolicyDriver {
 public:
  ResilientJob(int replicas, int max_restarts, bool has_started = true)
      : PolicyDriver(
            {Pserver(0), Pserver(1), Pserver(2), {.name = "trainer 0"}, {.name = "trainer 1"}},
            {.max_restarts = max_restarts, .can_start_joiners = true}),
        replicas_(replicas) {
    Enters(1, {true, true, true});
    if (has_started) Sends(0, Event::Kind::kAllTrainersJoined);
  }

  void Enters(int64_t epoch, std::vector<bool> is_present) {
    policy().OnEpoch({epoch, {.replicas = replicas_}, std::move(is_present)});
  }
  // It becomes process 5.
  void AddsPserver() { StartsJoiner(Pserver(3)); }
  std::string IsKilled(int process) { return Dies(process, SIGKILL); }
  std::string LosesHost(int process) {
    return Becomes(process, {.is_alive = false, .host_loss = "timeout"});
  }

  // Once all that are left have exited with `status`, the trainers first.
  SupervisionPolicy::Outcome End(int status) {
    for (int process = static_cast<int>(states().size()) - 1; process >= 0; --process) {
      if (states()[process].is_alive) Exits(process, status);
    }
    EXPECT_TRUE(policy().IsOver());
    return outcome();
  }

 private:
  static Command Pserver(int index) {
    return {.name = absl::StrCat("pserver ", index), .pserver = index};
  }

  const int replicas_;
};

TEST(PolicyOfReplicas, APserverRejoinsWhileRestartsLastAndIsThenDoneWithout) {
  ResilientJob job(2, 1);
  EXPECT_EQ(job.IsKilled(0), "'pserver 0 was killed by SIGKILL; starting it again', rejoin 0");
  job.Enters(2, {false, true, true});
  job.Enters(3, {true, true, true});
  EXPECT_EQ(job.IsKilled(1), "'pserver 1 was killed by SIGKILL; the job goes on without it'");
  job.Enters(4, {true, false, true});
  const JobEnd end = job.End(0).end;
  EXPECT_EQ(end.exit_status, 0);
  EXPECT_EQ(end.restarts, 1);
}

TEST(PolicyOfReplicas, WithoutThemOrBeforeTheStartADeathRestartsTheJob) {
  ResilientJob plain(1, 1);
  ResilientJob starting(2, 1, /*has_started=*/false);
  for (ResilientJob* job : {&plain, &starting}) {
    EXPECT_EQ(job->IsKilled(1), "SIGKILL 0, SIGKILL 2, SIGKILL 3, SIGKILL 4");
    EXPECT_TRUE(job->End(1).wants_restart);
  }
}

TEST(PolicyOfReplicas, LosingEveryCopyIsChargedOnce) {
  ResilientJob job(2, 1);
  job.IsKilled(0);
  job.IsKilled(1);
  job.Sends(2, Event::Kind::kNeedsRestart, "no other pserver has 'w'");
  EXPECT_THAT(job.After(0), HasSubstr("SIGKILL 2"));
  const SupervisionPolicy::Outcome outcome = job.End(1);
  EXPECT_TRUE(outcome.wants_restart);
  EXPECT_EQ(outcome.end.restarts, 0);
  EXPECT_EQ(outcome.end.cause, "pserver 1 was killed by SIGKILL (no other pserver has 'w')");
}

TEST(PolicyOfReplicas, AFailureAfterTheJobHasRecoveredIsItsOwn) {
  ResilientJob job(2, 5);
  job.IsKilled(0);
  job.Enters(2, {false, true, true});
  job.Exits(3, 7);
  const SupervisionPolicy::Outcome outcome = job.End(1);
  EXPECT_FALSE(outcome.wants_restart);
  EXPECT_EQ(outcome.end.cause, "trainer 0 exited with status 7");
}

TEST(PolicyOfReplicas, AJobThatFallsApartWithNoDeathIsRestarted) {
  ResilientJob job(2, 1);
  job.Sends(3, Event::Kind::kNeedsRestart, "no pserver is left");
  job.After(0);
  const SupervisionPolicy::Outcome outcome = job.End(1);
  EXPECT_TRUE(outcome.wants_restart);
  EXPECT_EQ(outcome.end.cause, "trainer 0 cannot go on: no pserver is left");
}

TEST(PolicyOfReplicas, APserverThatIsCutOffGivesUpAloneAndAJoinerThatFailsStaysDown) {
  ResilientJob job(2, 5);
  job.Enters(2, {true, true, false});
  job.Sends(2, Event::Kind::kNeedsRestart, "the job did not come together again");
  EXPECT_THAT(job.Exits(2, 1), HasSubstr("rejoin 2"));
  EXPECT_EQ(job.Exits(2, 2), "'pserver 2 exited with status 2; the job goes on without it'");
  EXPECT_EQ(job.End(0).end.exit_status, 0);
}

TEST(PolicyOfReplicas, AStoppedPserverIsKilledOnce) {
  ResilientJob job(2, 0);
  EXPECT_EQ(job.Becomes(1, {.is_stopped = true}), "");
  EXPECT_EQ(job.After(20'000),
            "'pserver 1 was stopped by a signal; the job goes on without it', SIGKILL 1");
  EXPECT_EQ(job.IsKilled(1), "");
  EXPECT_EQ(job.End(0).end.exit_status, 0);
}

TEST(PolicyOfReplicas, ALostHostIsOutlivedAndCalledAgainOnlyForARestart) {
  for (const bool restarts : {false, true}) {
    ResilientJob job(2, 1);
    EXPECT_EQ(job.LosesHost(0), "'pserver 0 was lost: timeout; the job goes on without it'");
    job.Enters(2, {false, true, true});
    if (restarts) job.IsKilled(3);
    EXPECT_EQ(job.End(0).end.has_lost_a_host, restarts);
  }
}

TEST(PolicyOfReplicas, ASaveGoesToAPserverThatServesAndIsWaitedFor) {
  ResilientJob job(2, 1);
  job.IsKilled(0);
  job.Enters(2, {false, true, true});
  EXPECT_EQ(job.Gets(SIGUSR1, /*saves=*/true), "SIGUSR1 1");
  EXPECT_THAT(job.Gets(SIGTERM, /*saves=*/true), HasSubstr("SIGTERM 1"));
  job.Exits(0, 0);
  EXPECT_EQ(job.After(3'600'000), "");
}

TEST(PolicyOfReplicas, AWaitingJoinerIsDismissedWhenTheJobEnds) {
  ResilientJob job(2, 1);
  job.IsKilled(0);
  job.Enters(2, {false, true, true});
  for (const int process : {3, 4, 1}) EXPECT_EQ(job.Exits(process, 0), "");
  EXPECT_EQ(job.Exits(2, 0), "SIGUSR2 0");
  EXPECT_EQ(job.After(2000), "SIGKILL 0");
  EXPECT_EQ(job.IsKilled(0), "");
  EXPECT_EQ(job.End(0).end.exit_status, 0);
}

TEST(PolicyOfReplacement, ATrainerThatHasSaidSoIsRestartedAloneEvenTwiceInARow) {
  ResilientJob job(1, 2);
  job.Sends(4, Event::Kind::kReplaceable);
  EXPECT_EQ(job.IsKilled(4), "'trainer 1 was killed by SIGKILL; starting it again', restart 4");
  EXPECT_THAT(job.IsKilled(4), HasSubstr("restart 4"));
  EXPECT_EQ(job.IsKilled(4), "");
  const SupervisionPolicy::Outcome outcome = job.End(1);
  EXPECT_FALSE(outcome.wants_restart);
  EXPECT_EQ(outcome.end.restarts, 2);
}

TEST(PolicyOfReplacement, AnObstacleIsLoggedAndTheJobRestarts) {
  ResilientJob job(1, 1);
  job.Sends(4, Event::Kind::kReplaceable);
  job.Sends(4, Event::Kind::kReplaceable, "its state is large");
  EXPECT_THAT(job.IsKilled(4),
              HasSubstr("'trainer 1 cannot be started again alone, since its state is large'"));
  EXPECT_TRUE(job.End(1).wants_restart);
}

TEST(PolicyOfReplacement, OneThatComesTooLateIsChargedOnce) {
  ResilientJob job(1, 1);
  job.Sends(4, Event::Kind::kReplaceable);
  job.IsKilled(4);
  for (const int process : {0, 1}) job.Exits(process, 0);
  EXPECT_EQ(job.Exits(2, 0), "SIGKILL 3, SIGKILL 4");
  const SupervisionPolicy::Outcome outcome = job.End(1);
  EXPECT_TRUE(outcome.wants_restart);
  EXPECT_EQ(outcome.end.restarts, 0);
}

TEST(PolicyOfReplacement, OneThatHasJoinedMayOutlastThePservers) {
  ResilientJob job(1, 1);
  job.Sends(4, Event::Kind::kReplaceable);
  job.IsKilled(4);
  job.Enters(2, {true, true, true});
  for (const int process : {0, 1, 2, 3}) job.Exits(process, 0);
  EXPECT_EQ(job.After(3'600'000), "");
  EXPECT_EQ(job.End(0).end.exit_status, 0);
}

TEST(PolicyOfResizing, PserversWithoutAPlaceMayEndAsTheyLike) {
  ResilientJob job(1, 1);
  job.AddsPserver();
  job.Enters(2, {true, true});
  EXPECT_EQ(job.DismissSurplus(), "SIGUSR2 2, SIGUSR2 5");
  EXPECT_EQ(job.Becomes(5, {.is_alive = false, .fatal_signal = SIGUSR2}), "");
  EXPECT_EQ(job.Exits(2, 0), "");
  EXPECT_EQ(job.End(0).end.exit_status, 0);
}

TEST(PolicyOfResizing, ADeathCountsOnceAnEpochShowsThatThePserverHadJoined) {
  ResilientJob job(2, 1);
  job.AddsPserver();
  EXPECT_THAT(job.IsKilled(5), Not(HasSubstr("rejoin")));
  job.Enters(2, {true, true, true, true});
  EXPECT_THAT(job.After(0), HasSubstr("rejoin 5"));
}

}  // namespace
}  // namespace blockmap::launcher

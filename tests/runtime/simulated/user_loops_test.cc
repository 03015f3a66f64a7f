// Seeded schedules of what a user's loop does beside pushing: Offer, Skip, Write and AllReduce,
// over links that drop.
#include <gmock/gmock.h>

#include "tests/support/locations.h"
#include "tests/support/marked_scripts.h"

namespace blockmap::test {
namespace {

using ::testing::AnyOf;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::SizeIs;

void RunOverDroppingLinks(ScriptedJob& job, Dice& dice) {
  for (int drop = 0; drop < 5; ++drop) {
    for (int64_t left = dice.Size(8); left > 0 && job.Step(); --left) {
    }
    job.simulation().DropALink(false);
  }
  job.Run();
}

// The buffer is offered with the step's gradient or another, and then cleared or filled again.
void AddOffersAndSkips(std::vector<Script>& scripts, Dice& dice) {
  for (Script& script : scripts) {
    for (ScriptedStep& step : script.steps) {
      for (auto& [name, gradient] : step.gradients) {
        gradient.is_skipped = dice.OneIn(5);
        for (int64_t left = name == "t" ? 0 : dice.Below(4); left > 0; --left) {
          gradient.earlier_values.push_back(dice.OneIn(2) ? gradient.values[0] : 0);
        }
      }
    }
  }
}

// Each trainer gets a step before which all meet. Returns those steps, by rank.
std::vector<int64_t> ChooseMeeting(std::vector<Script>& scripts, Dice& dice) {
  std::vector<int64_t> steps;
  for (size_t rank = 0; rank < scripts.size(); ++rank) {
    while (scripts[rank].steps.empty()) {
      scripts[rank].steps = RandomScripts(dice, static_cast<int>(scripts.size()))[rank].steps;
    }
    steps.push_back(dice.Below(std::ssize(scripts[rank].steps)));
  }
  return steps;
}

class UserLoops : public ::testing::Test {
 protected:
  ScratchFolder scratch_;
  MarkedPlans sync_{MarkedModel(), Mode::kSync};
  MarkedPlans async_{MarkedModel(), Mode::kAsync};
};

TEST_F(UserLoops, WhatIsAppliedIsWhatWasPushedWhateverTheBufferHeldSinceItsOffer) {
  for (int seed = 0; seed < 400 && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Dice dice(seed);
    const Plan& plan = (seed % 2 == 0 ? sync_ : async_).Any(dice);
    std::vector<Script> scripts = RandomScripts(dice, plan.map.trainers);
    AddOffersAndSkips(scripts, dice);
    ScriptedJob job(plan, scripts, {seed});
    RunOverDroppingLinks(job, dice);
    if (seed % 2 == 0) ExpectSyncSights(job, scripts);
    ExpectAllApplied(job, scripts);
  }
}

TEST_F(UserLoops, AllReducesCountEveryTrainerOnceAndLoseNoPushOfThoseWithMoreData) {
  for (int seed = 0; seed < 200 && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Dice dice(seed);
    const Plan& plan = (seed % 3 == 0 ? sync_ : async_).Any(dice);
    const int trainers = plan.map.trainers;
    std::vector<Script> scripts = RandomScripts(dice, trainers);
    for (int meeting = 0; meeting < 3; ++meeting) {
      const std::vector<int64_t> steps = ChooseMeeting(scripts, dice);
      for (int rank = 0; rank < trainers; ++rank) ++scripts[rank].steps[steps[rank]].all_reduces;
    }
    AddOffersAndSkips(scripts, dice);
    ScriptedJob job(plan, scripts,
                    {seed, seed % 3 == 1 ? std::optional(dice.Below(2)) : std::nullopt});
    RunOverDroppingLinks(job, dice);
    ExpectAllApplied(job, scripts);
    for (int rank = 0; rank < trainers; ++rank) {
      EXPECT_THAT(job.transcript(rank).sums, SizeIs(3));
      EXPECT_THAT(job.transcript(rank).sums,
                  Each(ElementsAre(trainers, trainers * (trainers - 1) / 2)));
    }
  }
}

TEST_F(UserLoops, AWriteReplacesJustTheEarlierPushesAndNoCheckpointHoldsHalfOfIt) {
  constexpr double kWritten = 3;
  for (int seed = 0; seed < 200 && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Dice dice(seed);
    const Plan& plan = (seed % 2 == 0 ? sync_ : async_).Any(dice);
    std::vector<Script> scripts = RandomScripts(dice, plan.map.trainers);
    const std::vector<int64_t> steps = ChooseMeeting(scripts, dice);
    for (size_t rank = 0; rank < scripts.size(); ++rank) {
      scripts[rank].steps[steps[rank]].writes = {{"w", kWritten}};
    }
    AddOffersAndSkips(scripts, dice);
    const SimulationOptions options = {
        .seed = seed,
        .checkpoints = {.folder = scratch_ / absl::StrCat(seed), .every = 1, .keep = 100}};
    ScriptedJob job(plan, scripts, options);
    RunOverDroppingLinks(job, dice);
    ASSERT_EQ(job.Failures(), "");

    const double change = kWritten - WeightsAfter(scripts, steps).at("w")[0];
    EXPECT_THAT(job.transcript(0).last.at("w"),
                Each(WeightsAfter(scripts, kMaxSteps).at("w")[0] + change));
    for (const SavedMoment& moment : ReadCheckpoints(options.checkpoints.folder)) {
      const Weights pushed = WeightsAfter(scripts, moment.states);
      const double w = pushed.at("w")[0];
      EXPECT_THAT(moment.weights.at("w"), AnyOf(Each(w), Each(w + change)));
      EXPECT_EQ(moment.weights.at("t"), pushed.at("t"));
    }
  }
}

}  // namespace
}  // namespace blockmap::test

// The calls for trainers whose loop is the user's: offers, skips, writes and meetings.
#include <cmath>
#include <numeric>
#include <thread>

#include "tests/runtime/client/calls.h"
#include "tests/support/served_plan.h"

namespace blockmap::test {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

constexpr int kElements = 20'000;

void Step(Client& client, float gradient) {
  ASSERT_OK(client.BeginStep(1));
  std::ranges::fill(GradientOf(client, 0), gradient);
  ASSERT_OK(client.Push(0));
  EndStep(client);
}

void StepWithoutGradient(Client& client) {
  ASSERT_OK(client.BeginStep(1));
  ASSERT_OK(client.Skip(0));
  EndStep(client);
}

// Runs each rank on a thread of its own.
void OnAll(const ServedPlan& plan, int trainers, const std::function<void(Client&, int)>& train) {
  std::vector<std::jthread> threads;
  threads.reserve(trainers);
  for (int rank = 0; rank < trainers; ++rank) {
    threads.emplace_back([&, rank] {
      const std::unique_ptr<Client> client = plan.Connect(rank);
      ASSERT_OK(client->SetLearningRate(1));
      train(*client, rank);
      std::ignore = client->Close();
    });
  }
}

class InterludesOver : public ::testing::TestWithParam<Transport> {};

TEST_P(InterludesOver, WhatIsPushedCountsAndNotWhatWasOffered) {
  for (const Mode mode : {Mode::kSync, Mode::kAsync}) {
    ServedPlan plan(Dense({kElements}), {.pservers = "2", .mode = mode}, GetParam());
    OnAll(plan, 1, [](Client& client, int) {
      for (const float pushed : {2, 3}) {
        std::ranges::fill(GradientOf(client, 0), 2);
        ASSERT_OK(client.Offer(0));
        if (pushed == 2) {
          ASSERT_OK(client.Refresh());
        }
        Step(client, pushed);
      }
      ASSERT_OK(client.Offer(0));
      StepWithoutGradient(client);
      EXPECT_THAT(Floats(client.Parameter(0)), Each(-4));
    });
    ASSERT_OK(plan.Outcome());
  }
}

TEST_P(InterludesOver, ASkipIsAZeroIfAnotherTrainerHasAGradient) {
  ServedPlan plan(Dense({kElements}), {.pservers = "2", .trainers = 2}, GetParam());
  OnAll(plan, 2, [](Client& client, int rank) {
    Step(client, 1);
    rank == 0 ? StepWithoutGradient(client) : Step(client, 6);
    EXPECT_THAT(Floats(client.Parameter(0)), Each(-3));
  });
  ASSERT_OK(plan.Outcome());
}

TEST_P(InterludesOver, AStepThatAllSkipLeavesAdamAsItWas) {
  std::vector<float> results[2];
  for (const int skips : {0, 1}) {
    const ModelSpec adam = {{{.name = "w", .shape = {kElements}, .optimizer = "adam"}}};
    ServedPlan plan(ModelPrograms(adam), {.pservers = "2"}, GetParam());
    OnAll(plan, 1, [&](Client& client, int) {
      Step(client, 1);
      if (skips != 0) StepWithoutGradient(client);
      Step(client, -3);
      results[skips] = Floats(client.Parameter(0));
    });
  }
  EXPECT_EQ(std::ssize(results[0]), kElements);
  EXPECT_TRUE(results[0] == results[1]);
}

TEST_P(InterludesOver, AWriteOfANanEndsTheJobAndOneOfAnInfinityDoesNot) {
  ServedPlan plan(Dense({kElements}), {.pservers = "2"}, GetParam());
  OnAll(plan, 1, [](Client& client, int) {
    const auto write = [&](float value) {
      return client.Write("w", kElements - 1, std::as_bytes(std::span(&value, 1)));
    };
    ASSERT_OK(write(-INFINITY));
    Step(client, 1);
    EXPECT_THAT(std::string(write(NAN).message()), HasSubstr("given to 'w' hold a NaN"));
  });
  EXPECT_FALSE(plan.Outcome().ok());
}

TEST_P(InterludesOver, AWriteAcrossBlocksReachesEveryTrainer) {
  constexpr int kMany = 3'000'000;
  for (const Mode mode : {Mode::kSync, Mode::kAsync}) {
    ServedPlan plan(Dense({kMany}), {.pservers = "2", .trainers = 2, .mode = mode}, GetParam());
    std::vector<float> wanted(kMany);
    std::iota(wanted.begin(), wanted.end(), 1);
    OnAll(plan, 2, [&](Client& client, int rank) {
      EXPECT_EQ(client.origin(), ValueOrigin::kStartupProgram);
      const auto rest = std::as_bytes(std::span(wanted).subspan(1));
      ASSERT_OK(client.AllReduce("before", Reduction::kSum, {}).status());
      EXPECT_THAT(client.Write("w", 2, rest), IsRefusal("not a range"));
      if (rank == 1) {
        ASSERT_OK(client.Write("w", 1, rest));
      }
      ASSERT_OK(client.AllReduce("after", Reduction::kSum, {}).status());
      ASSERT_OK(client.Refresh());
      EXPECT_TRUE(Floats(client.Parameter(0)) == wanted);
    });
    ASSERT_OK(plan.Outcome());
  }
}

INSTANTIATE_TEST_SUITE_P(, InterludesOver, ::testing::Values(Transport::kAuto, Transport::kTcp),
                         [](const auto& info) { return info.index == 0 ? "SharedMemory" : "Tcp"; });

TEST(AllReduce, CombinesInRankOrderAndKeepsANan) {
  ServedPlan plan(Dense({4}), {.trainers = 3});
  OnAll(plan, 3, [](Client& client, int rank) {
    const auto combined = [&](Reduction reduction, std::array<double, 3> by_rank) {
      double value = by_rank.at(rank);
      EXPECT_TRUE(client.AllReduce("test", reduction, {&value, 1}).value_or(false));
      return value;
    };
    EXPECT_EQ(combined(Reduction::kSum, {1e30, -1e30, 1}), 1);
    EXPECT_EQ(combined(Reduction::kMin, {3, -2, 5}), -2);
    EXPECT_EQ(combined(Reduction::kMax, {3, 5, -2}), 5);
    EXPECT_TRUE(std::isnan(combined(Reduction::kMax, {3, std::nan(""), 5})));
    std::vector<double> most(wire::kMaxReducedValues + 1, 1);
    EXPECT_THAT(client.AllReduce("", Reduction::kSum, most).status(), IsRefusal("up to 65536"));
    most.pop_back();
    ASSERT_OK(client.AllReduce(std::string(1000, 'x'), Reduction::kSum, most).status());
    EXPECT_THAT(most, Each(3));
  });
  ASSERT_OK(plan.Outcome());
}

TEST(AllReduce, LetsThoseWithMoreDataGoOnAndLeavesOutThoseWhoHaveFinished) {
  ServedPlan plan(Dense({4}), {.trainers = 3});
  OnAll(plan, 3, [](Client& client, int rank) {
    if (rank == 2) return;
    for (int step = 0; step < 3 * rank; ++step) Step(client, 1);
    double count = 1;
    while (!client.AllReduce("test", Reduction::kSum, {&count, 1}).value_or(true)) {
      ASSERT_OK(client.BeginStep(0));
      EndStep(client);
    }
    EXPECT_EQ(count, 2);
    EXPECT_THAT(Floats(client.Parameter(0)), ElementsAre(-2, -2, -2, -2));
  });
  ASSERT_OK(plan.Outcome());
}

TEST(AllReduce, CallsThatDifferEndTheJobAndAreNamed) {
  ServedPlan plan(Dense({4}), {.trainers = 2});
  OnAll(plan, 2, [](Client& client, int rank) {
    EXPECT_FALSE(client.AllReduce(rank == 0 ? "this" : "that", Reduction::kSum, {}).ok());
  });
  EXPECT_THAT(std::string(plan.Outcome().message()),
              HasSubstr("trainer 0 is in this, but trainer 1 is in that"));
}

}  // namespace
}  // namespace blockmap::test

// The search on simulated landscapes, without processes or clocks.
#include "launcher/tuner/search.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <random>
#include <set>

#include "launcher/tuner/metric.h"
#include "launcher/tuner/search_results.h"

namespace blockmap::tuner {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using enum Verdict;

Dimension Ordered(const char* key, int count, bool memory_grows = false) {
  Dimension dimension = {.key = key, .memory_grows = memory_grows};
  for (int i = 0; i < count; ++i) {
    dimension.values.push_back(std::to_string(i + 1));
    dimension.ranks.push_back(i);
  }
  return dimension;
}

Problem ProblemOf(const std::vector<Dimension>& dimensions, const Rules& rules = {}) {
  Problem problem = {Space(dimensions), rules};
  for (Setting setting = 0; setting < problem.space.size(); ++setting) {
    problem.forecasts.push_back({setting});
  }
  return problem;
}

Trial Measured(const Problem& problem, Setting setting, double metric, int64_t megabytes = 1) {
  return {.values = problem.space.ValuesOf(setting),
          .outcome = Outcome::kMeasured,
          .metric = metric,
          .peak_bytes = megabytes * kMegabyte,
          .seconds = 1};
}

Trial Ended(const Problem& problem, Setting setting, Outcome outcome) {
  return {.values = problem.space.ValuesOf(setting), .outcome = outcome, .seconds = 1};
}

std::vector<Verdict> Verdicts(const Problem& problem, const std::vector<Trial>& trials) {
  std::vector<Verdict> verdicts;
  for (const SettingResult& result : Rank(problem, trials).settings)
    verdicts.push_back(result.verdict);
  return verdicts;
}

struct Searched {
  std::vector<Trial> trials;
  End end = End::kSettled;
  std::optional<Setting> winner;
  double seconds = 0;
};

Searched Search(const Problem& problem, const std::function<Trial(const Candidate&)>& run) {
  Searched searched;
  std::variant<Candidate, End> step;
  while (std::holds_alternative<Candidate>(step = NextStep(problem, searched.trials))) {
    searched.trials.push_back(run(std::get<Candidate>(step)));
    searched.seconds += searched.trials.back().seconds;
  }
  searched.end = std::get<End>(step);
  searched.winner = Rank(problem, searched.trials).leader();
  return searched;
}

// Speeds with a peak somewhere in each dimension, and some interplay. A trial has a start-up and
// 32 logged values, of which the first are slow, and both it and they are noisy.
class Landscape {
 public:
  Landscape(const Problem& problem, int seed) : problem_(problem), random_(seed) {
    const Space& space = problem.space;
    std::vector<double> logs(space.size());
    for (int d = 0; d < space.dimension_count(); ++d) {
      const double last = std::ssize(space.dimensions()[d].values) - 1;
      const double peak = 1.4 * Uniform() - 0.2;
      const double steepness = Uniform();
      for (Setting s = 0; s < space.size(); ++s) {
        logs[s] -= steepness * std::pow(std::abs(space.Choice(s, d) / last - peak), 1.5);
      }
    }
    for (const double log : logs) speeds_.push_back(1000 * std::exp(log + Noise(0.02)));
  }

  Trial Run(const Candidate& candidate) {
    Trial trial = Measured(problem_, candidate.setting, 0);
    const double speed = speeds_[candidate.setting] * std::exp(Noise(0.02));
    std::vector<double> values;
    trial.seconds = 2 / 1000.0;
    while (values.size() < 32 && trial.outcome == Outcome::kMeasured) {
      values.push_back(speed * (values.size() < 2 ? 0.5 : 1) * std::exp(Noise(0.04)));
      trial.seconds += 1 / values.back();
      if (candidate.baseline && FallsBehind(*candidate.baseline, values))
        trial.outcome = Outcome::kDropped;
    }
    trial.metric = Summary(values);
    trial.curve = MetricCurve(values);
    return trial;
  }

  double ShareOfBest(Setting setting) const { return speeds_[setting] / std::ranges::max(speeds_); }

 private:
  // The standard's distributions differ between libraries.
  double Uniform() { return static_cast<double>(random_()) / 0x1p32; }
  double Noise(double deviation) {
    return 2 * deviation * (Uniform() + Uniform() + Uniform() - 1.5);
  }

  const Problem& problem_;
  std::mt19937 random_;
  std::vector<double> speeds_;
};

TEST(TunerSearch, ComesWithinFivePercentOfTheBestInAThirdOfTheGridsWork) {
  const Problem racing = ProblemOf(
      {Ordered("a", 3), Ordered("b", 2), Ordered("c", 4), {.key = "d", .values = {"x", "y"}}});
  Problem grid = racing;
  grid.rules.is_grid = true;
  constexpr int kSeeds = 100;
  int hits = 0;
  double cost = 0;
  for (int seed = 0; seed < kSeeds; ++seed) {
    Landscape landscape(racing, seed);
    const auto run = [&](const Candidate& candidate) { return landscape.Run(candidate); };
    const Searched raced = Search(racing, run);
    const Searched all = Search(grid, run);
    ASSERT_EQ(all.trials.size(), 48);
    ASSERT_EQ(raced.end, End::kSettled) << "seed " << seed;
    EXPECT_GT(landscape.ShareOfBest(raced.winner.value()), 0.9) << "seed " << seed;
    hits += landscape.ShareOfBest(*raced.winner) >= 0.95;
    cost += raced.seconds / all.seconds / kSeeds;
  }
  EXPECT_GE(hits, 97);
  EXPECT_LT(cost, 1.0 / 3);
}

TEST(TunerSearch, NoSettingWinsThatEverFailedOrReachedTheLimit) {
  const Problem problem = ProblemOf({Ordered(kPservers, 3), Ordered("b", 5, true), Ordered("c", 3)},
                                    {.limit_bytes = 40 * kMegabyte});
  for (int seed = 0; seed < 100; ++seed) {
    Landscape landscape(problem, seed);
    std::mt19937 random(seed);
    std::set<Setting> barred;
    const Searched searched = Search(problem, [&](const Candidate& candidate) {
      EXPECT_FALSE(barred.contains(candidate.setting)) << "seed " << seed;
      Trial trial = landscape.Run(candidate);
      trial.peak_bytes = 10 * kMegabyte * (problem.space.Choice(candidate.setting, 1) + 1);
      if (random() % 8 == 0) {
        trial = Ended(problem, candidate.setting,
                      seed % 2 == 0 ? Outcome::kFailed : Outcome::kTimedOut);
      }
      if (trial.has_failed() || trial.peak_bytes >= 40 * kMegabyte)
        barred.insert(candidate.setting);
      return trial;
    });
    ASSERT_TRUE(searched.winner) << "seed " << seed;
    EXPECT_FALSE(barred.contains(*searched.winner)) << "seed " << seed;
  }
}

TEST(TunerSearch, ALuckyTrialIsRepeatedAndLoses) {
  const Problem problem = ProblemOf({Ordered("a", 3)});
  bool was_lucky = false;
  const Searched searched = Search(problem, [&](const Candidate& candidate) {
    const bool is_lucky = candidate.setting == 0 && !std::exchange(was_lucky, true);
    return Measured(problem, candidate.setting,
                    is_lucky ? 125 : std::array{90, 100, 50}[candidate.setting]);
  });
  EXPECT_EQ(searched.winner, 1);
}

TEST(TunerSearch, MinimizesAMetricOfEitherSign) {
  const Problem problem = ProblemOf({Ordered("a", 9)}, {.direction = Direction::kMinimize});
  for (const double least : {2.0, 0.0, -7.0}) {
    const auto run = [&](const Candidate& candidate) {
      return Measured(problem, candidate.setting, least + std::abs(candidate.setting - 6));
    };
    EXPECT_EQ(Search(problem, run).winner, 6) << least;
  }
}

TEST(TunerSearch, KeepsToItsLimitsAndGivesUpOnABrokenCommand) {
  Problem problem = ProblemOf({Ordered("a", 8), Ordered("b", 8)}, {.max_trials = 4});
  const auto run = [&](const Candidate& candidate) {
    return Measured(problem, candidate.setting, 1 + candidate.setting);
  };
  const auto end_of = [&](const auto& each) {
    const Searched searched = Search(problem, each);
    return std::pair(searched.end, static_cast<int>(searched.trials.size()));
  };
  EXPECT_EQ(end_of(run), std::pair(End::kTrialLimit, 4));
  problem.rules = {.max_seconds = 2.5};
  EXPECT_EQ(end_of(run), std::pair(End::kTimeLimit, 3));
  problem.rules = {};
  EXPECT_EQ(end_of([&](const Candidate& candidate) {
              return Ended(problem, candidate.setting, Outcome::kFailed);
            }),
            std::pair(End::kNothingRuns, 5));
}

TEST(TunerSearch, DropsWhatIsSlowButNotASlowStartOrOneStall) {
  const Baseline baseline = {.metric = 100, .curve = {60, 100}, .margin = 0.1};
  const auto falls = [&](const std::vector<double>& values) {
    return FallsBehind(baseline, values);
  };
  EXPECT_FALSE(falls({1, 1, 1}));
  EXPECT_TRUE(falls({50, 50, 50, 50}));
  EXPECT_FALSE(falls({20, 40, 60, 60}));
  EXPECT_TRUE(falls({20, 40, 60, 60, 60, 60, 60, 60}));
  EXPECT_FALSE(falls({99, 99, 99, 99, 99, 5, 5, 95}));
}

TEST(TunerMemory, TheWinnersPeakIsStrictlyBelowTheLimitOrThereIsNone) {
  Problem problem = ProblemOf({Ordered("a", 4)});
  const std::vector<Trial> trials = {Measured(problem, 0, 100, 950), Measured(problem, 1, 90, 900),
                                     Measured(problem, 2, 80, 850), Measured(problem, 3, 70, 600)};
  for (const auto& [buffer, winner] : {std::pair(0, 0), {100, 2}, {300, 3}}) {
    problem.rules.limit_bytes = (1000 - buffer) * kMegabyte;
    EXPECT_EQ(Rank(problem, trials).leader(), winner) << buffer;
  }
  problem.rules.limit_bytes = 500 * kMegabyte;
  const SearchResults results(problem, "ips", trials);
  EXPECT_FALSE(results.leaderboard.leader());
  EXPECT_EQ(WhyNoWinner(results).message(),
            "no setting fits below 500 MB, which is max_mem_usage less buffer; the nearest is a=4, "
            "where a trainer reached 600 MB");
}

TEST(TunerMemory, AnOverflowRulesOutOnlyWhatMustNeedAsMuch) {
  const Problem problem = ProblemOf({Ordered(kPservers, 3), Ordered("batch_size", 3, true)});
  Trial overflow = Ended(problem, 4, Outcome::kOutOfMemory);
  overflow.peak_bytes = kMegabyte;
  EXPECT_THAT(Verdicts(problem, {overflow}), ElementsAre(kOpen, kOpen, kOpen, kOpen, kTooBig,
                                                         kNeedsMoreMemory, kOpen, kOpen, kOpen));
  overflow.peak_is_pservers = true;
  EXPECT_THAT(Verdicts(problem, {overflow}),
              ElementsAre(kOpen, kNeedsMoreMemory, kNeedsMoreMemory, kOpen, kTooBig,
                          kNeedsMoreMemory, kOpen, kOpen, kOpen));
}

TEST(TunerMemory, APlanThatIsTooBigOrATwinNeverRuns) {
  Problem problem = ProblemOf({Ordered("a", 3)}, {.limit_bytes = 100});
  problem.forecasts = {{0, 100}, {1, 99}, {1, 99}};
  EXPECT_THAT(Verdicts(problem, {}), ElementsAre(kPlanTooBig, kOpen, kSamePlan));
  problem.rules.limit_bytes = 99;
  EXPECT_THAT(std::string(WhyNoWinner({problem, "ips", {}}).message()),
              HasSubstr("where a pserver is estimated at"));
}

TEST(TunerMemory, RaisingTheCapReopensWhatItEnded) {
  Problem problem = ProblemOf({Ordered("a", 2, true)}, {.limit_bytes = 100});
  Trial killed = Ended(problem, 0, Outcome::kOutOfMemory);
  killed.killed_above_bytes = 100;
  EXPECT_THAT(Verdicts(problem, {killed}), ElementsAre(kTooBig, kNeedsMoreMemory));
  problem.rules.limit_bytes = 200;
  EXPECT_THAT(Verdicts(problem, {killed}), ElementsAre(kOpen, kOpen));
}

TEST(TunerSearch, PruneTriesAValueOnlyIfThoseBeforeItDoNotRun) {
  const Problem problem =
      ProblemOf({{.key = "recompute", .values = {"no", "some", "all"}, .prunes_later = true}});
  EXPECT_THAT(
      Verdicts(problem, {Ended(problem, 0, Outcome::kOutOfMemory), Measured(problem, 1, 5)}),
      ElementsAre(kTooBig, kFits, kListedLater));
}

}  // namespace
}  // namespace blockmap::tuner

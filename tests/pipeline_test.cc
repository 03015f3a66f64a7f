// Properties that hold for any model and layout. A failure names its seed.
#include <gtest/gtest.h>

#include <random>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "plan/codec/codec.h"
#include "plan/figures.h"
#include "tests/support/damage.h"
#include "tests/support/models.h"
#include "tests/support/plans.h"
#include "tests/support/random_models.h"

namespace blockmap::test {
namespace {

TEST(Properties, AnyModelAndLayoutVerifiesAndIsReproducible) {
  for (int seed = 0; seed < 400; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const ModelSpec spec = RandomModel(dice);
    TranspileOptions options = RandomOptions(dice);
    const absl::StatusOr<Plan> plan = VerifiedPlan(ModelPrograms(spec), options);
    ASSERT_TRUE(plan.ok()) << plan.status();
    ASSERT_EQ(plan->map.variables.size(), spec.parameters.size());
    ASSERT_GE(std::ranges::max(plan->map.PserverElements()), plan->map.lower_bound_elements);
    if (options.pservers == "1") {
      ASSERT_EQ(BalanceOf(plan->map).total.blocks, spec.parameters.size());
    }
    options.trainers *= 7;
    ASSERT_TRUE(AllBytes(*plan) == AllBytes(VerifiedPlan(ModelPrograms(spec), options).value()))
        << "programs depend neither on the run nor on the number of trainers";
  }
}

TEST(Properties, FromAMillionElementsAPserverTheFullestIsWithinOnePercent) {
  int checked = 0;
  for (int seed = 0; seed < 400; ++seed) {
    Dice dice(seed);
    ModelSpec spec;
    int64_t total = 0;
    for (int64_t left = dice.Size(7); left > 0; --left) {
      const bool is_table = dice.OneIn(6);
      const Shape shape = {dice.Size(is_table ? 22 : 14), dice.Size(is_table ? 7 : 12)};
      spec.parameters.push_back({absl::StrCat("p", left), shape, "sgd", is_table});
      total += shape[0] * shape[1];
    }
    if (total < 2'000'000) continue;
    const int64_t pservers = std::min(total / 1'000'000, 1 + dice.Size(6));
    const BlockMap map =
        VerifiedPlan(ModelPrograms(spec), {.pservers = absl::StrCat(pservers)}).value().map;
    EXPECT_LE(BalanceOf(map).imbalance, 1.01) << "seed " << seed;
    ++checked;
  }
  EXPECT_GT(checked, 100);
}

TEST(Properties, TheLeastCountOfAMemoryRefusalIsTheFirstThatFits) {
  int checked = 0;
  for (int seed = 0; seed < 60; ++seed) {
    Dice dice(seed);
    const ProgramPair programs = ModelPrograms(RandomModel(dice));
    TranspileOptions options = RandomOptions(dice);
    options.pserver_memory_bytes =
        std::ranges::max(VerifiedPlan(programs, options).value().map.pserver_memory_bytes);
    options.pservers = "1";
    const absl::Status refusal = VerifiedPlan(programs, options).status();
    if (refusal.ok()) continue;
    int least = 1;
    do {
      options.pservers = absl::StrCat(++least);
    } while (!VerifiedPlan(programs, options).ok() && least < 64);
    EXPECT_TRUE(absl::EndsWith(refusal.message(), absl::StrCat("fit is ", least, " pservers")))
        << "seed " << seed << ", least " << least << ": " << refusal;
    ++checked;
  }
  EXPECT_GT(checked, 20);
}

// What tests/fuzz explores at length. The verifier is the last resort, and may not become the rule.
TEST(Properties, TheAnalysisRefusesNearlyAllDamageThatWouldSpoilAPlan) {
  int refused = 0;
  std::vector<std::string> left_to_verifier;
  for (const std::string& fixture : FixtureNames()) {
    const ProgramPair whole = FixturePrograms(fixture);
    for (int seed = 0; seed < 60; ++seed) {
      std::mt19937_64 random(seed);
      ProgramPair programs = whole;
      for (int edit = 0; edit <= seed % 3; ++edit) Damage(random, programs);
      if (!CheckStructure(programs.main).ok() || !CheckStructure(programs.startup).ok()) continue;
      const Mode mode = seed % 2 == 0 ? Mode::kSync : Mode::kAsync;
      const absl::Status status = VerifiedPlan(programs, SmallBlocks(3, mode)).status();
      if (absl::IsInvalidArgument(status)) {
        ++refused;
      } else if (!status.ok()) {
        left_to_verifier.push_back(absl::StrCat(fixture, ", seed ", seed, ": ", status.ToString()));
      }
    }
  }
  EXPECT_LT(std::ssize(left_to_verifier), refused / 100) << absl::StrJoin(left_to_verifier, "\n");
}

}  // namespace
}  // namespace blockmap::test

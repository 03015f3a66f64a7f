// What the transpiler accepts, pservers can run.
#include <gmock/gmock.h>

#include "absl/strings/match.h"
#include "plan/pserver_ops.h"
#include "runtime/executor/op_table.h"
#include "runtime/update/compile.h"
#include "runtime/update/shard.h"
#include "tests/support/plans.h"
#include "transpiler/runnable.h"

namespace blockmap::test {
namespace {

template <typename Table>
OpTypes TypesOutsideTheBackwardPass(const Table& table) {
  OpTypes types;
  for (const auto& each : table) {
    if (!absl::StrContains(each.first, "_grad")) {
      types.insert(each.first);
    }
  }
  return types;
}

TEST(KnownOps, AreThoseOfTheRuntime) {
  EXPECT_THAT(OpsOnBlocks(), ::testing::UnorderedElementsAreArray(
                                 TypesOutsideTheBackwardPass(update::Lowerings())));
  EXPECT_THAT(OpsOnWholeTensors(),
              ::testing::UnorderedElementsAreArray(TypesOutsideTheBackwardPass(AllOps())));
}

TEST(KnownOps, TheTranspilerRefusesJustWhatAPserverWould) {
  std::set<std::string> refused;
  for (const std::string& name : FixtureNames()) {
    for (const Mode mode : {Mode::kSync, Mode::kAsync}) {
      const absl::StatusOr<Plan> plan = VerifiedPlan(FixturePrograms(name), SmallBlocks(3, mode));
      if (!plan.ok()) continue;
      absl::Status at_start;
      for (const ProgramPair& each : plan->pservers) {
        at_start.Update(update::Shard::CheckCanRun(plan->map, each.main, each.startup));
      }
      EXPECT_EQ(CheckPserversCanRun(*plan).ok(), at_start.ok()) << name << ": " << at_start;
      if (!at_start.ok()) refused.insert(name);
    }
  }
  EXPECT_THAT(refused,
              ::testing::ElementsAre("dpsgd", "lookahead", "model_average", "orthogonal_v2"));
}

}  // namespace
}  // namespace blockmap::test

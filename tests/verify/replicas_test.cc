#include "tests/support/models.h"
#include "tests/verify/planting.h"

namespace blockmap::test {
namespace {

// `w` is whole, on two of three pservers.
const Plan& Replicated() {
  static const Plan kPlan =
      VerifiedPlan(ModelPrograms({.parameters = {{"w", {4, 4}, "lars_momentum"}}}),
                   {.pservers = "3", .replicas = 2})
          .value();
  return kPlan;
}

Block& OnlyBlock(Plan& plan) { return plan.map.variables[0].blocks[0]; }
ProgramPair& ItsReplica(Plan& plan) { return plan.pservers[OnlyBlock(plan).replicas[0]]; }

TEST(VerifyReplicas, InTheMap) {
  ExpectFault(Replicated(), "'w' has 1 owner instead of 2",
              [](Plan& plan) { OnlyBlock(plan).replicas.clear(); });
  ExpectFault(Replicated(), "'w' is owned by pserver 0 twice",
              [](Plan& plan) { OnlyBlock(plan).replicas = {0}; });
  ExpectFault(Replicated(), "'w' is owned by pserver 3, which does not exist",
              [](Plan& plan) { OnlyBlock(plan).replicas = {3}; });
  ExpectFault(Replicated(), "cannot have 4 owners among 3 pservers",
              [](Plan& plan) { plan.map.replicas = 4; });
  ExpectFault(Replicated(), "not a native one for sync mode",
              [](Plan& plan) { plan.map.mode = Mode::kAsync; });
  ExpectFault(Replicated(), "is not held by the pservers that are listed", [](Plan& plan) {
    for (Persistable& each : plan.map.persistables) each.replicas.clear();
  });
}

TEST(VerifyReplicas, InTheirOwnersPrograms) {
  ExpectFault(Replicated(), "pserver_1.pb: block 'w' is served 0 times",
              [](Plan& plan) { Take(ItsReplica(plan).main, kServeOp); });
  ExpectFault(Replicated(), "pserver_1.pb: 'w' is updated by 0 ops",
              [](Plan& plan) { Take(ItsReplica(plan).main, "lars_momentum"); });
  ExpectFault(Replicated(), "pserver_1_startup.pb: 'w' is initialised by 0 ops",
              [](Plan& plan) { Take(ItsReplica(plan).startup, "", "w"); });
  ExpectFault(Replicated(), "pserver_1.pb: total .* takes 0 parts from block 'w' here but 1",
              [](Plan& plan) { Take(ItsReplica(plan).main, kReduceOp, "w"); });
  ExpectFault(Replicated(), "pserver_2.pb: .* names block 'w', which pserver 0 owns",
              [](Plan& plan) { plan.pservers[2] = ItsReplica(plan); });
  ExpectFault(Replicated(), "is ended by 2 pservers, but with replicas all 3",
              [](Plan& plan) { Take(plan.pservers[2].main, kTotalsOp); });
}

}  // namespace
}  // namespace blockmap::test

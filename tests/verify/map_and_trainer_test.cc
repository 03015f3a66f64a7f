#include <limits>
#include <random>

#include "tests/verify/planting.h"

namespace blockmap::test {
namespace {

using ::testing::Contains;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

void ExpectMapFault(const std::string& pattern,
                    const std::function<void(BlockMap&, Variable& w)>& plant) {
  ExpectFault(Clipped(), "^block_map.json: .*" + pattern,
              [&](Plan& plan) { plant(plan.map, Named(plan.map.variables, "w")); });
}

void ExpectTrainerFault(const std::string& pattern, const std::function<void(Program&)>& plant) {
  ExpectFault(Clipped(), "^trainer.pb: .*" + pattern,
              [&](Plan& plan) { plant(plan.trainers[0].main); });
}

TEST(VerifyMap, BlocksTileInWholeRows) {
  ExpectMapFault("'w.block1' starts .* a gap",
                 [](BlockMap&, Variable& w) { w.blocks[1].offset_elements += 320; });
  ExpectMapFault("'w.block1' starts .* an overlap",
                 [](BlockMap&, Variable& w) { w.blocks[1].offset_elements -= 320; });
  ExpectMapFault("blocks of 'w' cover 20160 of its 20480",
                 [](BlockMap&, Variable& w) { w.blocks.back().size_elements -= 320; });
  ExpectMapFault("blocks of 'w' cover 0", [](BlockMap&, Variable& w) { w.blocks.clear(); });
  ExpectMapFault("'w.block0' .* not whole rows of 320", [](BlockMap&, Variable& w) {
    ++w.blocks[0].size_elements;
    ++w.blocks[1].offset_elements;
    --w.blocks[1].size_elements;
  });
  for (const int64_t size : {int64_t{0}, int64_t{-320}, std::numeric_limits<int64_t>::max()}) {
    ExpectMapFault("'w.block1' has size",
                   [&](BlockMap&, Variable& w) { w.blocks[1].size_elements = size; });
  }
  for (const int64_t columns : {int64_t{0}, int64_t{-1}, int64_t{1} << 62}) {
    ExpectMapFault("'w' .* cannot be tiled", [&](BlockMap&, Variable& w) { w.shape[1] = columns; });
  }
}

TEST(VerifyMap, IdsNamesAndOwners) {
  ExpectMapFault("'w.block1' has id 99", [](BlockMap&, Variable& w) { w.blocks[1].id = 99; });
  ExpectMapFault("two blocks are named 'w.block0'",
                 [](BlockMap&, Variable& w) { w.blocks[1].name = "w.block0"; });
  ExpectMapFault(R"('x\\n' is not named after)",
                 [](BlockMap&, Variable& w) { w.blocks[1].name = "x\n"; });
  ExpectMapFault("'w.block1' has the name of a persistable",
                 [](BlockMap& map, Variable&) { map.persistables.push_back({"w.block1"}); });
  ExpectMapFault("variable 'w' is listed twice",
                 [](BlockMap& map, Variable& w) { map.variables.push_back(w); });
  ExpectMapFault("'w.block1' is owned by pserver 3",
                 [](BlockMap&, Variable& w) { w.blocks[1].pserver = 3; });
  ExpectMapFault("'w.block0' and 'w.block1' are neighbours",
                 [](BlockMap&, Variable& w) { w.blocks[1].pserver = w.blocks[0].pserver; });
  ExpectMapFault("two pservers have the endpoint",
                 [](BlockMap& map, Variable&) { map.pservers[1] = map.pservers[0]; });
  ExpectMapFault("'w' has the unknown type", [](BlockMap&, Variable& w) { w.dtype = "float33"; });
  ExpectMapFault("'w' is split although", [](BlockMap&, Variable& w) { w.whole_reason = "op"; });
  ExpectMapFault("'w' is pulled by rows but", [](BlockMap&, Variable& w) { w.pull_rows = true; });
}

TEST(VerifyMap, Persistables) {
  const auto expect = [](const std::string& name, const std::string& pattern,
                         const std::function<void(Persistable&)>& plant) {
    ExpectMapFault(pattern,
                   [&](BlockMap& map, Variable&) { plant(Named(map.persistables, name)); });
  };
  expect("w", "'w' has no update", [](Persistable& w) { w.updates = 0; });
  expect("w", "'w' has no initializer", [](Persistable& w) { w.initializers = 0; });
  expect("w", "'w' has one shape or type", [](Persistable& w) { w.dtype = "float64"; });
  expect("w", "'w' is not listed", [](Persistable& w) { w.kind = PersistableClass::kTrainer; });
  expect("w", "parameter 'v' has no blocks", [](Persistable& w) { w.name = "v"; });
  expect("w", "persistable 'b' is listed twice", [](Persistable& w) { w.name = "b"; });
  expect("w_moment1_0", "follows 'v'", [](Persistable& state) { state.parameter = "v"; });
  expect("w_moment1_0", "cannot be cut with 'w'", [](Persistable& state) { state.shape = {1}; });
  expect("learning_rate_0", "held by pserver -1", [](Persistable& rate) { rate.pserver = -1; });
  expect("learning_rate_0", "pserver 1 is not the first",
         [](Persistable& rate) { rate.pserver = 1; });
}

TEST(VerifyMap, MapAndProgramsAreOfOnePlan) {
  Plan plan = Clipped();
  plan.map.mode = Mode::kAsync;
  EXPECT_THAT(Verify(plan), Contains(HasSubstr("block_map.json: the fingerprint is")));
  plan = Clipped();
  std::swap(plan.pservers[0].startup, plan.pservers[1].startup);
  EXPECT_THAT(Verify(plan),
              Contains(HasSubstr("pserver_0_startup.pb: it is stamped as 'pserver_1")));
  plan = Clipped();
  plan.trainers = RealPlan("sgd_v1", 3).trainers;
  EXPECT_THAT(Verify(plan), Contains(HasSubstr("trainer.pb: it is stamped as 'trainer' of plan")));
  ExpectFault(Clipped(), "needs programs for 1 trainer", [](Plan& p) { p.trainers.clear(); });
  ExpectFault(Clipped(), "pserver_1.pb: .* no blocks", [](Plan& p) { p.pservers[1].main = {}; });
  EXPECT_THAT(Verify(Plan()), Contains("block_map.json: there are no pservers"));
}

TEST(VerifyMap, StopsAtTheMostFaults) {
  Plan plan = Clipped();
  plan.map.persistables.resize(1000);
  EXPECT_EQ(Verify(plan).size(), kMaxFaults);
}

TEST(VerifyTrainer, EachVariableTravelsOnce) {
  ExpectTrainerFault("'w' is pushed 0 times", [](Program& p) { Take(p, kPushOp, "w"); });
  ExpectTrainerFault("'w' is pushed 2 times", [](Program& p) { Repeat(p, kPushOp, "w"); });
  ExpectTrainerFault("'w' is pulled 0 times", [](Program& p) { Take(p, kPullOp, "w"); });
  ExpectTrainerFault("'table' is pulled 2 times", [](Program& p) { Repeat(p, kPullRowsOp); });
  ExpectTrainerFault("'table' is pushed by .* instead of blockmap_push_rows",
                     [](Program& p) { Find(p, kPushRowsOp)->type = kPushOp; });
  ExpectTrainerFault("names 'v', which is not in the map",
                     [](Program& p) { Find(p, kPushOp)->SetAttr(StringAttr("variable", "v")); });
  ExpectTrainerFault("does not list the blocks of 'w'",
                     [](Program& p) { Find(p, kPullOp, "w")->SetAttr(LongsAttr("blocks", {})); });
  ExpectTrainerFault("does not list the owners of 'w'",
                     [](Program& p) { Find(p, kPushOp, "w")->SetAttr(IntsAttr("pservers", {})); });
  ExpectTrainerFault("push of 'w' sends 'b@GRAD'",
                     [](Program& p) { Find(p, kPushOp, "w")->SetInputs("X", {"b@GRAD"}); });
  ExpectTrainerFault("'w' is pulled into 'b'",
                     [](Program& p) { Find(p, kPullOp, "w")->SetOutputs("Out", {"b"}); });
  ExpectTrainerFault("'w@GRAD' is declared as", [](Program& p) {
    Reshape(p, "w@GRAD", {320, 64});
  });
  ExpectTrainerFault("'w' is declared as", [](Program& p) { Reshape(p, "w", {320, 64}); });
  ExpectFault(Clipped(), "^trainer_startup.pb: 'w' is pulled 0 times",
              [](Plan& plan) { Take(plan.trainers[0].startup, kPullOp, "w"); });
  ExpectFault(RealPlan("frozen_distributed_table", 2), "'table' is pushed 1 time instead of never",
              [](Plan& plan) {
                Find(plan.trainers[0].main, kPushOp)->SetAttr(StringAttr("variable", "table"));
              });
}

TEST(VerifyTrainer, APushWaitsForWritersAndReadersAndPrecedesThePulls) {
  ExpectTrainerFault("'w@GRAD' is pushed before .* has written it",
                     [](Program& p) { MoveToFront(p, kPushOp, "w"); });
  ExpectTrainerFault("'w@GRAD' is pushed after .*blockmap_pull",
                     [](Program& p) { MoveToEnd(p, kPushOp, "w"); });
  ExpectTrainerFault("'w@GRAD' is pushed but never written",
                     [](Program& p) { Take(p, "mul_grad", "w@GRAD"); });
  const auto after_push = [](Program& p, const Op& op) {
    p.top().ops.insert(Find(p, kPushOp, "w") + 1, op);
  };
  ExpectTrainerFault("'w' is pushed before .*assign.* has read its old value",
                     [&](Program& p) { after_push(p, Assign("w", "x")); });
  ExpectTrainerFault("'w' is pushed before .*conditional_block.* has read its old value",
                     [&](Program& p) { after_push(p, Nested(p, Assign("w", "x"))); });
  ExpectTrainerFault("'w@GRAD' is pushed before .*conditional_block.* has written it",
                     [&](Program& p) { after_push(p, Nested(p, Assign("x", "w@GRAD"))); });

  Plan sound = Clipped();
  Program& trainer = sound.trainers[0].main;
  after_push(trainer, Nested(trainer, Assign("x", "w@GRAD"), {VarNamed(trainer, "w@GRAD")}));
  trainer.top().ops.push_back(Assign("w", "x"));
  EXPECT_THAT(Verify(sound), IsEmpty()) << "a local hides the gradient; a pulled value may be read";
}

TEST(VerifyTrainer, ATablePulledByRowsIsNeverHeld) {
  ExpectTrainerFault("table 'table' is declared", [](Program& p) {
    p.top().vars.push_back(VarNamed(p, "w").WithName("table"));
  });
  ExpectTrainerFault("uses table 'table'",
                     [](Program& p) { Find(p, "lookup_table")->SetInputs("W", {"table"}); });
  ExpectTrainerFault("before rows of 'table' are pulled",
                     [](Program& p) { MoveToFront(p, "lookup_table"); });
  ExpectTrainerFault("pulled before their ids 'ids'",
                     [](Program& p) { p.top().ops.push_back(Assign("x", "ids")); });
  ExpectTrainerFault("'table' is pushed before .* has read its old value", [](Program& p) {
    p.top().ops.push_back(Assign(Find(p, kPullRowsOp)->Output("Rows"), "x"));
  });
  ExpectTrainerFault("does not have the RowIds",
                     [](Program& p) { Find(p, kPushRowsOp)->SetInputs("RowIds", {}); });
  ExpectTrainerFault("1 Ids and 0 LocalIds",
                     [](Program& p) { Find(p, kPullRowsOp)->RemoveOutputs("LocalIds"); });
  ExpectTrainerFault("'table' has no row 2000", [](Program& p) {
    Find(p, kPullRowsOp)->SetAttr(LongsAttr("pinned_rows", Shape{2000}));
  });
}

TEST(VerifyTrainer, NothingOfThePserversStays) {
  const Op sgd = {.type = "sgd", .inputs = {{"Param", {"w"}}, {"Grad", {"w@GRAD"}}}};
  ExpectTrainerFault("optimizer sgd updates 'w'", [&](Program& p) { AppendNested(p, sgd); });
  ExpectTrainerFault("writes 'w', which only its pservers may change",
                     [](Program& p) { p.top().ops.push_back(Assign("x", "w")); });
  ExpectTrainerFault("state 'w_moment1_0' is declared", [](Program& p) {
    p.top().vars.push_back(VarNamed(p, "w").WithName("w_moment1_0"));
  });
  ExpectTrainerFault("blockmap_serve does not belong",
                     [](Program& p) { p.top().ops.push_back({kServeOp}); });
  ExpectTrainerFault("blockmap_push is in sub-block 1",
                     [](Program& p) { AppendNested(p, *Find(p, kPushOp)); });
}

TEST(VerifyTrainer, ReducesItsOwnGradientInAsyncModeOnly) {
  const Plan async = RealPlan("global_norm_sparse_l2", 3, Mode::kAsync);
  ExpectFault(async, "^trainer.pb: blockmap_reduce does not belong",
              [](Plan& plan) { plan.map.mode = Mode::kSync; });
  ExpectFault(async, "^trainer.pb: .*blockmap_reduce. reads .* before anything has written it",
              [](Plan& plan) { MoveToFront(plan.trainers[0].main, kReduceOp); });
  ExpectFault(async, "^trainer.pb: .* adds to total .* read earlier",
              [](Plan& plan) { MoveToEnd(plan.trainers[0].main, kReduceOp); });
  ExpectFault(async, "^trainer.pb: .* adds to total .* never used",
              [](Plan& plan) { Take(plan.trainers[0].main, kPushScalarsOp); });
}

// Whether each edit is a fault is not known, so this only shows that none crashes.
TEST(Verify, SurvivesRandomEdits) {
  std::mt19937 random(1);
  const auto pick = [&](auto& items) -> auto& { return items[random() % items.size()]; };
  const std::vector<int64_t> numbers = {-1, 0, 1, 1 << 30, std::numeric_limits<int64_t>::min()};
  int faulty = 0;
  for (int round = 0; round < 500; ++round) {
    Plan plan = Clipped();
    ProgramPair& pair = pick(round % 3 == 0 ? plan.trainers : plan.pservers);
    OpBlock& block = (round % 5 == 0 ? pair.startup : pair.main).top();
    for (int edit = 0; edit < 3; ++edit) {
      Op& op = pick(block.ops);
      switch (random() % 6) {
        case 0:
          std::swap(op, pick(block.ops));
          break;
        case 1:
          std::swap(op.inputs, op.outputs);
          break;
        case 2:
          op.type = pick(block.ops).type;
          break;
        case 3:
          pick(block.vars).desc = Encoded(proto::VarDesc());
          break;
        case 4:
          pick(block.vars).name += "?";
          break;
        default:
          if (!op.attrs.empty()) op.SetAttr(LongAttr(pick(op.attrs)->name(), pick(numbers)));
      }
    }
    faulty += Verify(plan).empty() ? 0 : 1;
  }
  EXPECT_GT(faulty, 400);
}

}  // namespace
}  // namespace blockmap::test

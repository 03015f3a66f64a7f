#include "tests/verify/planting.h"

namespace blockmap::test {
namespace {

int OwnerOfBlock1() {
  BlockMap map = Clipped().map;
  return Named(map.variables, "w").blocks.at(1).pserver;
}

// Both plant in the programs of the pserver that owns `w.block1`.
void ExpectStepFault(const std::string& pattern, const std::function<void(Program&)>& plant) {
  ExpectFault(Clipped(), "^" + PserverStem(OwnerOfBlock1()) + ".pb: .*" + pattern,
              [&](Plan& plan) { plant(plan.pservers[OwnerOfBlock1()].main); });
}

void ExpectStartupFault(const std::string& pattern, const std::function<void(Program&)>& plant) {
  ExpectFault(Clipped(), "^" + PserverStem(OwnerOfBlock1()) + "_startup.pb: .*" + pattern,
              [&](Plan& plan) { plant(plan.pservers[OwnerOfBlock1()].startup); });
}

const std::string kBlock = "w.block1";
const std::string kGradient = "w@GRAD.block1";
const std::string kMoment = "w_moment1_0.block1";
const std::string kPower = "w_beta1_pow_acc_0";

TEST(VerifyPserver, EachPushIsReceivedAsItIsSent) {
  const auto receive = [](Program& p) { return Find(p, kReceiveOp, kGradient); };
  ExpectStepFault("'w.block1' is received 0 times",
                  [](Program& p) { Take(p, kReceiveOp, kGradient); });
  ExpectStepFault("'w.block1' is received 2 times",
                  [](Program& p) { Repeat(p, kReceiveOp, kGradient); });
  ExpectStepFault("'w.block1' is received into 'w.block1'",
                  [&](Program& p) { receive(p)->SetOutputs("Out", {kBlock}); });
  ExpectStepFault("'w.block1' is received by rows",
                  [&](Program& p) { receive(p)->SetAttr(BoolAttr("rows", true)); });
  ExpectStepFault("'w.block1' is received as a 'sum' instead of a mean",
                  [&](Program& p) { receive(p)->SetAttr(StringAttr("reduction", "sum")); });
  ExpectStepFault("'w.block1' is received but never used",
                  [](Program& p) { MoveToEnd(p, kReceiveOp, kGradient); });
  ExpectStepFault("names block 999, which is not in the map",
                  [&](Program& p) { receive(p)->SetAttr(LongAttr("block", 999)); });
  ExpectStepFault("names block 'w.block0', which pserver . owns", [&](Program& p) {
    receive(p)->SetAttr(LongAttr("block", receive(p)->GetInt("block") - 1));
  });
  ExpectStepFault("'w@GRAD.block1' is declared as float32 .64, 320.", [](Program& p) {
    Reshape(p, kGradient, {64, 320});
  });
  ExpectFault(Clipped(), "'w@GRAD.block1' is declared as float32 .* should be float64",
              [](Plan& plan) {
                VarNamed(plan.trainers[0].main, "w@GRAD") =
                    TensorVar("w@GRAD", proto::VarType::FP64, Shape{64, 320});
              });
}

TEST(VerifyPserver, EachBlockIsServedOnceItIsFinal) {
  ExpectStepFault("'w.block1' is served 0 times", [](Program& p) { Take(p, kServeOp, kBlock); });
  ExpectStepFault("'w.block1' is served 2 times", [](Program& p) { Repeat(p, kServeOp, kBlock); });
  ExpectStepFault("'w.block1' is served before .*adam",
                  [](Program& p) { MoveToFront(p, kServeOp, kBlock); });
  ExpectStepFault("'w.block1' is served from",
                  [](Program& p) { Find(p, kServeOp, kBlock)->SetInputs("X", {kMoment}); });
}

TEST(VerifyPserver, BlocksAndStateLiveOnTheirOwnerAlone) {
  for (const std::string& name : {kBlock, kMoment}) {
    ExpectStepFault(name + "' is not declared$", [&](Program& p) { Undeclare(p, name); });
    ExpectStepFault(name + "' is declared as", [&](Program& p) { Reshape(p, name, {64, 320}); });
    ExpectStartupFault(name + "' is declared as", [&](Program& p) { Reshape(p, name, {1}); });
    ExpectStepFault(name + "' is not declared persistable", [&](Program& p) {
      VarNamed(p, name) = VarNamed(p, name).WithPersistable(false);
    });
  }
  for (const std::string name : {"w", "w.block0", "w_moment1_0.block0"}) {
    const auto declare = [&](Program& p) {
      p.top().vars.push_back(VarNamed(p, kBlock).WithName(name));
    };
    ExpectStepFault("'" + name + "' is declared, but the map does not put it", declare);
    ExpectStartupFault("'" + name + "' is not declared in pserver", declare);
  }
}

TEST(VerifyPserver, EverythingIsUpdatedAsOftenAsTheMapSays) {
  for (const std::string& name : {kBlock, kMoment}) {
    ExpectStepFault(name + "' is updated by 0 ops", [](Program& p) { Take(p, "adam", kBlock); });
    ExpectStepFault(name + "' is updated by 2 ops", [](Program& p) { Repeat(p, "adam", kBlock); });
  }
  ExpectStepFault(kPower + "' is updated by 2 ops",
                  [](Program& p) { Find(p, "adam", kBlock)->SetOutputs("Beta1PowOut", {kPower}); });
  ExpectStepFault(kPower + "' is updated by 2 ops",
                  [](Program& p) { AppendNested(p, Assign(kPower, kPower)); });
  ExpectFault(
      RealPlan("frozen_distributed_table", 1), "'table' is updated by 1 op instead of 0",
      [](Plan& plan) { plan.pservers[0].main.top().ops.push_back(Assign("table", "table")); });
}

TEST(VerifyPserver, EverythingIsInitialisedAsTheMapSays) {
  for (const std::string& name : {kBlock, kMoment, kPower}) {
    ExpectStartupFault(name + "' is initialised by 0 ops", [&](Program& p) { Take(p, "", name); });
    ExpectStartupFault(name + "' is initialised by 2 ops",
                       [&](Program& p) { Repeat(p, "", name); });
  }
  ExpectStartupFault("gives 'w.block1' the shape .64, 320.", [](Program& p) {
    Find(p, "", kBlock)->SetAttr(LongsAttr("shape", Shape{64, 320}));
  });
  for (const Attr& wrong : {LongAttr("blockmap_offset", 0), StringAttr("blockmap_variable", "b")}) {
    ExpectStartupFault("does not draw 'w.block1' from element [1-9][0-9]* of 'w'",
                       [&](Program& p) { Find(p, "", kBlock)->SetAttr(wrong); });
  }
  ExpectStartupFault("reads 'w_moment1_0.block1' before anything has written it",
                     [](Program& p) { *Find(p, "", kMoment) = Assign(kMoment, kMoment); });
}

TEST(VerifyPserver, OpsReadOnlyWhatExistsAndKeepToTheirBlock) {
  ExpectStepFault("reads 'learning_rate_0', which is not declared",
                  [](Program& p) { Undeclare(p, "learning_rate_0"); });
  ExpectStepFault("adam. reads .* before anything has written it",
                  [](Program& p) { MoveToFront(p, "adam", kBlock); });
  ExpectStepFault("writes 'v', which is not declared",
                  [](Program& p) { p.top().ops.push_back(Assign(kPower, "v")); });
  ExpectStepFault("mixes blocks", [](Program& p) {
    const auto other = std::ranges::find_if(p.top().ops, [](const Op& op) {
      return op.type == kReceiveOp && op.Output("Out") != kGradient;
    });
    const Op wrong = Assign(other->Output("Out"), kMoment);
    p.top().ops.push_back(wrong);
  });
  ExpectStepFault("computes .* from block 'w.block1' alone",
                  [](Program& p) { p.top().ops.push_back(Assign(kBlock, kPower)); });
  ExpectStepFault("computes .* from block 'w.block1' alone", [](Program& p) {
    p.top().ops.push_back({"sum", {{"X", {kBlock, kPower}}}, {{"Out", {kPower}}}});
  });
  ExpectStepFault("blockmap_push does not belong",
                  [](Program& p) { p.top().ops.push_back({kPushOp}); });
  ExpectFault(RealPlan("sgd_v1", 40), "owns no block but runs", [](Plan& plan) {
    for (ProgramPair& pserver : plan.pservers) pserver.main.top().ops.push_back({"increment"});
  });
}

TEST(VerifyPserver, ReceivedScalarsArePushed) {
  const Plan fed = RealPlan("fed_rate", 2);
  ExpectFault(fed, "pserver_1.pb: scalar 'rate' is received, but the trainer does not push it",
              [](Plan& plan) { Take(plan.trainers[0].main, kPushScalarsOp); });
  ExpectFault(fed, "trainer.pb: .* is not the only push of scalars",
              [](Plan& plan) { Repeat(plan.trainers[0].main, kPushScalarsOp); });
  ExpectFault(fed, "trainer.pb: 'rate' is pushed as a scalar but",
              [](Plan& plan) { Reshape(plan.trainers[0].main, "rate", {2}); });
  ExpectFault(fed, "pserver_1.pb: 'rate' is declared as",
              [](Plan& plan) { Reshape(plan.pservers[1].main, "rate", {2}); });
}

void SetOnAllTotals(Plan& plan, const Attr& attr) {
  for (ProgramPair& pserver : plan.pservers) {
    for (Op& op : pserver.main.top().ops) {
      if (op.type == kTotalsOp) op.SetAttr(attr);
    }
  }
}

TEST(VerifyTotals, AreWrittenThenCompletedThenRead) {
  ExpectStepFault("reads total .* before its stage has ended",
                  [](Program& p) { MoveToEnd(p, kTotalsOp); });
  ExpectStepFault("which no later blockmap_totals completes",
                  [](Program& p) { MoveToEnd(p, kReduceOp); });
  ExpectStepFault("assign. writes total", [](Program& p) {
    p.top().ops.insert(Find(p, kTotalsOp), Assign(kPower, Find(p, kTotalsOp)->Output("Out")));
  });
  ExpectStepFault("ends stage . after stage", [](Program& p) { Repeat(p, kTotalsOp); });
}

TEST(VerifyTotals, TakeAPartFromEveryBlock) {
  const auto without_reductions = [](Program& p) {
    std::erase_if(p.top().ops, [](const Op& op) { return op.type == kReduceOp; });
  };
  ExpectStepFault("takes 0 parts from block 'w.block1' but 1 from 'w.block0'", without_reductions);
  ExpectFault(Clipped(), "no pserver adds to total", [&](Plan& plan) {
    for (ProgramPair& pserver : plan.pservers) without_reductions(pserver.main);
  });
}

TEST(VerifyTotals, AllPserversAgree) {
  const auto expect = [](const std::string& pattern, const Attr& attr) {
    ExpectFault(Clipped(), "^pserver_2.pb: .*" + pattern,
                [&](Plan& plan) { Find(plan.pservers[2].main, kTotalsOp)->SetAttr(attr); });
  };
  expect("has id 7 in stage", LongsAttr("ids", Shape{7}));
  expect("has 0 ids for 1 total", LongsAttr("ids", {}));
  expect("has 2 participants here but 3", IntAttr("participants", 2));
  ExpectFault(Clipped(), "has 0 participants instead of 3",
              [](Plan& plan) { SetOnAllTotals(plan, IntAttr("participants", 0)); });
  ExpectFault(RealPlan("lamb", 1), "has 1 participant instead of 0",
              [](Plan& plan) { SetOnAllTotals(plan, IntAttr("participants", 1)); });
  ExpectFault(Clipped(), "is shared without pserver 0", [](Plan& plan) {
    Take(plan.pservers[0].main, kTotalsOp);
    SetOnAllTotals(plan, IntAttr("participants", 2));
  });
  ExpectFault(Clipped(), "shares total .* in async mode",
              [](Plan& plan) { plan.map.mode = Mode::kAsync; });
  ExpectFault(RealPlan("lamb", 1), "share id 0", [](Plan& plan) {
    Op& op = *Find(plan.pservers[0].main, kTotalsOp);
    op.SetAttr(LongsAttr("ids", Shape(op.Outputs("Out").size(), 0)));
  });
}

}  // namespace
}  // namespace blockmap::test

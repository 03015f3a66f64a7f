// Planted faults in plans for stock Paddle.
#include "tests/fluid/fluid_plans.h"
#include "tests/verify/planting.h"

namespace blockmap::test {
namespace {

using Names = std::vector<std::string>;

// Pserver 0 has out_b and w.block0; pserver 1 has b, out_w and w.block1.
Plan Dense(Mode mode = Mode::kSync) { return FluidPlan("sgd_v1", ForFluid(2, mode)); }
Plan WithTable() { return FluidPlan("table_looked_up_twice"); }

Program& Trainer(Plan& plan) { return plan.trainers[1].main; }
Program& Pserver(Plan& plan) { return plan.pservers[1].main; }

constexpr const char* kBiasOf0 = "b@GRAD@blockmap.trainer_0";
constexpr const char* kBiasOf1 = "b@GRAD@blockmap.trainer_1";

void SetStrings(Op& op, const std::string& attr, const Names& values) {
  op.SetAttr(StringsAttr(attr, values));
}

void Reverse(Op& op, const std::string& attr) {
  Names values = op.GetStrings(attr);
  std::ranges::reverse(values);
  SetStrings(op, attr, values);
}

void Erase(Program& program, const Op& op) {
  for (OpBlock& block : program.blocks) {
    const auto found = std::ranges::find(block.ops, &op, [](const Op& each) { return &each; });
    if (found != block.ops.end()) block.ops.erase(found);
  }
}

TEST(VerifyFluidTrainer, Sends) {
  const Plan plan = Dense();
  ExpectFault(plan, "gradient of 'b' is sent 0 times",
              [](Plan& p) { Take(Trainer(p), "send", kBiasOf1); });
  ExpectFault(plan, "gradient of 'b' is sent 2 times",
              [](Plan& p) { Repeat(Trainer(p), "send", kBiasOf1); });
  ExpectFault(plan, "is sent before it is written",
              [](Plan& p) { MoveToFront(Trainer(p), "send", kBiasOf1); });
  ExpectFault(plan, "takes 'b@GRAD' before it is complete",
              [](Plan& p) { MoveToFront(Trainer(p), "assign", kBiasOf1); });
  ExpectFault(plan, "to be of pserver 0, but pserver 1 owns 'b'", [](Plan& p) {
    SetStrings(*Find(Trainer(p), "send", kBiasOf1), "epmap", {p.map.pservers[0]});
  });
  ExpectFault(plan, "names the endpoint '127.0.0.1:1', which is not in the map", [](Plan& p) {
    SetStrings(*Find(Trainer(p), "send", kBiasOf1), "epmap", {"127.0.0.1:1"});
  });
  ExpectFault(plan, "does not cut 'w@GRAD' as the map does", [](Plan& p) {
    Find(Trainer(p), "split_byref")->SetAttr(IntsAttr("sections", std::vector{1, 63}));
  });
  ExpectFault(plan, "speaks for trainer 0",
              [](Plan& p) { Find(Trainer(p), "send")->SetAttr(IntAttr("trainer_id", 0)); });
  ExpectFault(plan, "sub-block 1 talks to pservers",
              [](Plan& p) { AppendNested(Trainer(p), Take(Trainer(p), "send")); });
}

TEST(VerifyFluidTrainer, Receives) {
  const Plan plan = Dense();
  ExpectFault(plan, "trainer_1_startup.pb: 'b' is received 0 times",
              [](Plan& p) { Take(p.trainers[1].startup, "recv"); });
  ExpectFault(plan, "has 1 pserver for 5 variables",
              [](Plan& p) { SetStrings(*Find(Trainer(p), "recv"), "epmap", {p.map.pservers[0]}); });
  ExpectFault(plan, "does not join the received blocks of 'w' in order", [](Plan& p) {
    Find(Trainer(p), "concat")->SetInputs("X", {"w.block1", "w.block0"});
  });
  ExpectFault(plan, "'w' is written by 0 ops", [](Plan& p) { Take(Trainer(p), "concat"); });
  ExpectFault(plan, "trainer_1.pb: .*'w.block1'.*\\[1, 320\\]", [](Plan& p) {
    Reshape(Trainer(p), "w.block1", {1, 320});
  });
}

TEST(VerifyFluidTrainer, Barriers) {
  const Plan plan = Dense();
  ExpectFault(plan, "trainer_1_startup.pb: it has 0 fetch_barrier ops instead of 1",
              [](Plan& p) { Take(p.trainers[1].startup, "fetch_barrier"); });
  ExpectFault(plan, "is sent after op 0 \\(send_barrier\\)",
              [](Plan& p) { MoveToFront(Trainer(p), "send_barrier"); });
  ExpectFault(plan, "is received before .*send_barrier",
              [](Plan& p) { MoveToEnd(Trainer(p), "send_barrier"); });
  ExpectFault(plan, "does not name, once each, the pservers", [](Plan& p) {
    SetStrings(*Find(Trainer(p), "send_barrier"), "endpoints", {p.map.pservers[0]});
  });
  ExpectFault(FluidPlan("tied_table"), "nothing waits for the update on pserver", [](Plan& p) {
    std::erase_if(Trainer(p).top().ops, [](const Op& op) { return op.type == "recv"; });
  });
  ExpectFault(Dense(Mode::kAsync), "it has 1 send_barrier op instead of 0",
              [](Plan& p) { Trainer(p).top().ops.push_back({.type = "send_barrier"}); });
}

TEST(VerifyFluidTrainer, RemoteTables) {
  const Plan plan = WithTable();
  ExpectFault(plan, "does not list the blocks, rows and owners of 'table'",
              [](Plan& p) { Reverse(*Find(Trainer(p), "distributed_lookup_table"), "endpoints"); });
  ExpectFault(plan, "needs all of table 'table'", [](Plan& p) {
    Find(Trainer(p), "lookup_table_grad")->SetAttr(BoolAttr("is_sparse", false));
  });
  ExpectFault(plan, "must get its shape from one fake_init",
              [](Plan& p) { Find(p.trainers[1].startup, "fake_init")->type = "fill_constant"; });
}

TEST(VerifyFluidTrainer, TrainersMustDrawAlike) {
  ExpectFault(FluidPlan("frozen_and_unused"), "'frozen' is not drawn as on trainer 0", [](Plan& p) {
    Find(p.trainers[1].startup, "", "frozen")->SetAttr(IntAttr("seed", 0));
  });
}

TEST(VerifyFluidPserver, Settings) {
  const Plan plan = Dense();
  for (const auto& [attr, fault] : std::vector<std::pair<Attr, std::string>>{
           {StringAttr("endpoint", "127.0.0.1:1"), "it listens on '127.0.0.1:1'"},
           {IntAttr("Fanin", 3), "it expects 3 trainers instead of 2"},
           {IntAttr("distributed_mode", 1), "it does not serve in sync mode"},
           {IntAttr("rpc_get_thread_num", 2), "rpc_get_thread_num is too low"}}) {
    ExpectFault(plan, fault, [planted = attr](Plan& p) { Serve(p, 1).SetAttr(planted); });
  }
  ExpectFault(plan, "its top block is not one listen_and_serv",
              [](Plan& p) { Pserver(p).top().ops.push_back(Assign("b", "b@GRAD")); });
}

TEST(VerifyFluidPserver, Messages) {
  const Plan plan = Dense();
  ExpectFault(plan, "trainer 1 sends 'b@GRAD@blockmap.trainer_1', which is not accepted",
              [](Plan& p) { std::erase(Serve(p, 1).inputs[0].args, kBiasOf1); });
  ExpectFault(plan, "'b@GRAD' is accepted, but no trainer sends it",
              [](Plan& p) { Serve(p, 1).inputs[0].args.emplace_back("b@GRAD"); });
  ExpectFault(plan, "has another type or shape than on trainer 1",
              [](Plan& p) { Reshape(Pserver(p), kBiasOf1, {3}); });
}

TEST(VerifyFluidPserver, Merges) {
  const Plan plan = Dense();
  ExpectFault(plan, "trainer_1' is not summed, once, into 'b@GRAD'",
              [](Plan& p) { OpWriting(Pserver(p), "sum", "b@GRAD").SetInputs("X", {kBiasOf0}); });
  ExpectFault(plan, "trainer_0' is not summed, once, into 'b@GRAD'", [](Plan& p) {
    OpWriting(Pserver(p), "sum", "b@GRAD").SetInputs("X", {kBiasOf0, kBiasOf0, kBiasOf1});
  });
  ExpectFault(plan, "'b@GRAD' is scaled by 1 instead of 0.5",
              [](Plan& p) { Erase(Pserver(p), OpWriting(Pserver(p), "scale", "b@GRAD")); });
  ExpectFault(plan, "reads 'b@GRAD', which has no value yet",
              [](Plan& p) { Erase(Pserver(p), OpWriting(Pserver(p), "sum", "b@GRAD")); });
}

TEST(VerifyFluidPserver, Storage) {
  const Plan plan = Dense();
  ExpectFault(plan, "'b' is updated by 0 ops",
              [](Plan& p) { Erase(Pserver(p), OpWriting(Pserver(p), "sgd", "b")); });
  ExpectFault(plan, "pserver_1_startup.pb: 'w.block1' is initialised by 0 ops",
              [](Plan& p) { Take(p.pservers[1].startup, "", "w.block1"); });
}

TEST(VerifyFluidPserver, BlocksThatRunSideBySideShareNothing) {
  const Plan plan =
      FluidPlan(ModelSpec{.parameters = {{"w", {8}}}, .scheduled = true}, ForFluid(1));
  ExpectFault(plan, "uses 'rate' while block 1 writes it",
              [](Plan& p) { p.pservers[0].main.blocks.back().header.set_parent_idx(0); });
}

TEST(VerifyFluidPserver, AsyncTriggers) {
  const Plan plan = Dense(Mode::kAsync);
  const auto edit = [](const std::function<void(Names&)>& change) {
    return [change](Plan& p) {
      Names entries = Serve(p, 1).GetStrings("grad_to_block_id");
      change(entries);
      SetStrings(Serve(p, 1), "grad_to_block_id", entries);
    };
  };
  ExpectFault(plan, "no block runs when 'step@blockmap.of_trainer_1' arrives",
              edit([](Names& entries) { entries.pop_back(); }));
  ExpectFault(plan, "does not pair a message with a block of its own",
              edit([](Names& entries) { entries.push_back(entries.front()); }));
  ExpectFault(plan, "the last message of trainer 0 does not run one update of 'b'", [](Plan& p) {
    Op& update = OpWriting(Pserver(p), "sgd", "b");
    Pserver(p).blocks[1].ops.push_back(update);
    Erase(Pserver(p), update);
  });
}

}  // namespace
}  // namespace blockmap::test

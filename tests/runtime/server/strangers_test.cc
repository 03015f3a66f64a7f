// What a pserver does with callers that are not its job's, and with members that break the rules.
#include <gmock/gmock.h>

#include "tests/support/forged_frames.h"
#include "tests/support/plans.h"
#include "tests/support/scripted_job.h"

namespace blockmap::test {
namespace {

using ::testing::AllOf;
using ::testing::Each;
using ::testing::HasSubstr;

class Strangers : public ::testing::Test {
 protected:
  std::string Hello(const std::function<void(wire::Hello&)>& change = {}) const {
    wire::Control message;
    wire::Hello& hello = *message.mutable_hello();
    hello.set_fingerprint(plan_.map.fingerprint);
    hello.mutable_sender()->set_index(1);
    hello.set_trainers(2);
    hello.set_ping_milliseconds(100);
    if (change) change(hello);
    return FrameBytes({.message_bytes = static_cast<uint32_t>(message.ByteSizeLong())},
                      message.SerializeAsString());
  }

  // What pserver 0 fails with when trainer 1 sends this after it has joined.
  std::string FaultOfMember(const std::string& frames) {
    Simulation& simulation = StartWithoutTrainerOne();
    Simulation::Link& link = simulation.Intrude(0);
    link.other->incoming = Hello() + ControlBytes("join {}");
    simulation.Settle();
    link.other->incoming = frames;
    simulation.Settle();
    const absl::Status outcome = simulation.pserver(0).node().outcome().value_or(absl::OkStatus());
    EXPECT_EQ(CulpritOf(outcome), ProcessId::Trainer(1));
    return std::string(outcome.message());
  }

  // The header of a frame about pserver 0's block of a variable.
  wire::Header HeaderFor(wire::Kind kind, int variable, int64_t size) const {
    const std::vector<Block>& blocks = plan_.map.variables[variable].blocks;
    const int64_t id = std::ranges::find(blocks, 0, &Block::pserver)->id;
    return {.kind = kind, .epoch = wire::kFirstEpoch, .block = id, .size = size};
  }

  // Returns all that pserver 0 answers.
  static std::string Say(Simulation& simulation, const std::string& bytes) {
    Simulation::Link& link = simulation.Intrude(0);
    link.other->incoming = bytes;
    simulation.Settle();
    return link.incoming;
  }

  // Trainer 1 has not started, and the others have.
  Simulation& StartWithoutTrainerOne() {
    job_.emplace(plan_, std::vector<Script>(2, {std::vector(2, step_)}));
    Simulation& simulation = job_->simulation();
    simulation.trainer_process(1).health = Simulation::Process::Health::kStopped;
    simulation.Settle();
    return simulation;
  }

  void ExpectTheJobIsUnharmed() {
    job_->simulation().trainer_process(1).health = Simulation::Process::Health::kUnborn;
    job_->Run();
    ASSERT_EQ(job_->Failures(), "");
    EXPECT_THAT(job_->transcript(0).last.at("w"), Each(0.5));
    EXPECT_THAT(job_->transcript(0).last.at("t"), Each(1));
  }

  const Plan plan_ =
      VerifiedPlan(
          ModelPrograms({{{.name = "w", .shape = {8}, .initial_value = 1},
                          {.name = "t", .shape = {8, 1}, .is_table = true, .initial_value = 1}}}),
          {.pservers = "2", .trainers = 2, .min_block_elements = 4})
          .value();
  const ScriptedStep step_ = {.gradients = {{"w", {{0.25}}}}, .rate = 1};
  std::optional<ScriptedJob> job_;
};

TEST_F(Strangers, AreToldWhatIsWrongWithTheirHello) {
  Simulation& simulation = StartWithoutTrainerOne();
  const auto answer = [&](const std::function<void(wire::Hello&)>& change) {
    return Say(simulation, Hello(change));
  };
  EXPECT_THAT(answer([](wire::Hello& hello) { hello.set_fingerprint("0123abcd"); }),
              AllOf(HasSubstr("0123abcd"), HasSubstr(plan_.map.fingerprint)));
  EXPECT_THAT(answer([](wire::Hello& hello) { hello.set_pserver(1); }), HasSubstr("same order"));
  EXPECT_THAT(answer([](wire::Hello& hello) { hello.set_trainers(3); }),
              HasSubstr("it counts 3 trainers and the pserver 2"));
  EXPECT_THAT(answer([](wire::Hello& hello) { hello.mutable_sender()->set_index(-1); }),
              HasSubstr("expects no trainer -1"));
  EXPECT_THAT(answer([](wire::Hello& hello) { hello.mutable_sender()->set_index(0); }),
              HasSubstr("has a trainer 0 already"));
  ExpectTheJobIsUnharmed();
}

TEST_F(Strangers, APserverThatPserverZeroRefusesFailsWithTheReason) {
  Plan plan = VerifiedPlan(ModelPrograms({{{"w", {8}}}, Clip::kByGlobalNorm}),
                           {.pservers = "2", .min_block_elements = 4})
                  .value();
  Simulation simulation(plan, {});
  simulation.processes()[1].health = Simulation::Process::Health::kStopped;
  simulation.Settle();
  Say(simulation, Hello([&](wire::Hello& hello) {
        hello.set_fingerprint(plan.map.fingerprint);
        hello.mutable_sender()->set_is_pserver(true);
        hello.set_trainers(1);
      }));
  simulation.processes()[1].health = Simulation::Process::Health::kUnborn;
  simulation.Settle();
  EXPECT_THAT(std::string(simulation.pserver(1).node().outcome().value().message()),
              HasSubstr("refuses this process: the job has a pserver 1 already"));
}

TEST_F(Strangers, MalformedAndOversizedFramesAreRefused) {
  Simulation& simulation = StartWithoutTrainerOne();
  EXPECT_THAT(Say(simulation, FrameBytes({.message_bytes = 1 << 30})), HasSubstr("may have 8192"));
  for (const std::string& bytes :
       {FrameBytes({.payload_bytes = -1}), FrameBytes({.payload_bytes = int64_t{1} << 60}),
        FrameBytes({.message_bytes = 3}, "\xff\xff\xff"),
        FrameBytes(HeaderFor(wire::Kind::kGradient, 0, 4), std::string(16, 'A')),
        Hello() + ControlBytes("begin_step { step: 1 samples: 1 }")}) {
    EXPECT_THAT(Say(simulation, bytes), HasSubstr("malformed or out of turn"));
  }
  Say(simulation, ControlBytes("abort { reason: 'stop' }"));
  ExpectTheJobIsUnharmed();
}

std::string RandomFrames(Dice& dice) {
  std::string bytes;
  for (int64_t left = dice.Size(2); left > 0; --left) {
    bytes += RandomFrame([&] { return static_cast<int>(dice.Below(256)); });
  }
  return bytes;
}

TEST_F(Strangers, NoiseNeverStopsAPserverOrChangesAWeight) {
  Simulation& simulation = StartWithoutTrainerOne();
  for (int round = 0; round < 300; ++round) Say(simulation, RandomFrames(simulation.dice()));
  ExpectTheJobIsUnharmed();
}

TEST_F(Strangers, OneThatSaysNothingOrGoesAwayAfterHelloFreesItsPlace) {
  Simulation& simulation = StartWithoutTrainerOne();
  const Simulation::Link& silent = simulation.Intrude(0);
  Say(simulation, Hello());
  while (!silent.other->is_closed) {
    ASSERT_LE(simulation.now(), std::chrono::seconds(1));
    simulation.Tick();
    simulation.Settle();
  }
  ExpectTheJobIsUnharmed();
}

TEST_F(Strangers, AnyoneMayAskWhomThePserverWaitsFor) {
  EXPECT_THAT(Say(StartWithoutTrainerOne(), ControlBytes("ask_status {}")),
              HasSubstr("step 1: waiting 0 s for trainer 0, trainer 1"));
  ExpectTheJobIsUnharmed();
}

TEST_F(Strangers, AMemberCannotMakeThePserverHoldMoreThanThePlanAllows) {
  EXPECT_THAT(FaultOfMember(FrameBytes(HeaderFor(wire::Kind::kLookup, 1, 1 << 20))),
              HasSubstr("malformed"));
  const std::string write = ControlBytes("write_range {}").substr(sizeof(wire::Header));
  EXPECT_THAT(FaultOfMember(FrameBytes({.message_bytes = static_cast<uint32_t>(write.size()),
                                        .payload_bytes = 1 << 30}) +
                            write),
              HasSubstr("may have 4194304"));
  std::string requests;
  for (int count = 0; count < 100; ++count) {
    requests += FrameBytes(HeaderFor(wire::Kind::kLookup, 1, 0));
  }
  EXPECT_THAT(FaultOfMember(requests), HasSubstr("does not take the answers"));
}

TEST_F(Strangers, AFrameMustNameThisLayoutAndOneOfThisPserversBlocks) {
  wire::Header header = HeaderFor(wire::Kind::kLookup, 1, 0);
  ++header.epoch;
  EXPECT_THAT(FaultOfMember(FrameBytes(header)), HasSubstr("epoch 2 of the layout, not 1"));
  --header.epoch;
  const std::vector<Block>& blocks = plan_.map.variables[1].blocks;
  header.block = std::ranges::find(blocks, 1, &Block::pserver)->id;
  EXPECT_THAT(FaultOfMember(FrameBytes(header)), HasSubstr("is not this pserver's"));
}

TEST_F(Strangers, RowsOutsideTheBlockAreTheSendersFault) {
  const std::string id(sizeof(int64_t), 'A');
  EXPECT_THAT(FaultOfMember(FrameBytes(HeaderFor(wire::Kind::kLookup, 1, 1), id)),
              HasSubstr("out of order or out of range"));
}

TEST_F(Strangers, CannotTakeOverAStreamWithoutItsIncarnation) {
  Simulation& simulation = StartWithoutTrainerOne();
  for (const char* guess : {"0", "1"}) {
    const std::string resume =
        absl::StrCat("resume { received_bytes: 56 incarnation: ", guess, "}");
    EXPECT_THAT(Say(simulation, ControlBytes(resume)), HasSubstr("given up on this process"));
  }
  ExpectTheJobIsUnharmed();
}

// Under the sanitizers this also shows that no field leads outside a buffer.
TEST_F(Strangers, AMemberThatSendsNoiseEndsTheJobAndIsNamed) {
  const std::string opening = Hello() + ControlBytes("join {}");
  for (int seed = 0; seed < 400; ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Dice dice(seed);
    Simulation& simulation = StartWithoutTrainerOne();
    Simulation::Link& link = simulation.Intrude(0);
    link.other->incoming = opening;
    simulation.Settle();
    if (dice.OneIn(2)) {
      link.other->incoming = ControlBytes("begin_step { step: 1 samples: 1 }");
    }
    link.other->incoming += RandomFrames(dice);
    job_->Run();
    const absl::Status& outcome = *simulation.pserver(0).node().outcome();
    ASSERT_FALSE(outcome.ok());
    // An Abort's own text is passed on as it is.
    if (!absl::IsAborted(outcome) || link.incoming.find("bad message") != std::string::npos) {
      EXPECT_THAT(std::string(outcome.message()), HasSubstr("trainer 1"));
    }
  }
}

}  // namespace
}  // namespace blockmap::test

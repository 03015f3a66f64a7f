// What a pserver does with callers that are not its job's, and with members that break the rules.
#include <gmock/gmock.h>

#include <cstring>
#include <limits>

#include "proto/wire.pb.h"
#include "tests/support/plans.h"
#include "tests/support/scripted_job.h"

namespace blockmap::test {
namespace {

using protocol::Header;
using protocol::Kind;
using ::testing::AllOf;
using ::testing::Each;
using ::testing::HasSubstr;

std::string Record(Header header, const std::string& payload = "") {
  if (!payload.empty()) header.payload_bytes = std::ssize(payload);
  return std::string(reinterpret_cast<const char*>(&header), sizeof(header)) + payload;
}

class Strangers : public ::testing::Test {
 protected:
  std::string Hello(const std::function<void(proto::Hello&)>& change = {},
                    int64_t version = protocol::kVersion) const {
    proto::Hello hello;
    hello.set_fingerprint(plan_.map.fingerprint);
    hello.set_index(1);
    hello.set_trainers(2);
    hello.set_ping_milliseconds(100);
    if (change) change(hello);
    return Record({.kind = Kind::kHello, .step = version}, hello.SerializeAsString());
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
  const auto answer = [&](const std::function<void(proto::Hello&)>& change) {
    return Say(simulation, Hello(change));
  };
  EXPECT_THAT(answer([](proto::Hello& hello) { hello.set_fingerprint("0123abcd"); }),
              AllOf(HasSubstr("0123abcd"), HasSubstr(plan_.map.fingerprint)));
  EXPECT_THAT(answer([](proto::Hello& hello) { hello.set_pserver(1); }), HasSubstr("same order"));
  EXPECT_THAT(answer([](proto::Hello& hello) { hello.set_trainers(3); }),
              HasSubstr("it counts 3 trainers and the pserver 2"));
  EXPECT_THAT(answer([](proto::Hello& hello) { hello.set_index(-1); }),
              HasSubstr("expects no trainer -1"));
  EXPECT_THAT(answer([](proto::Hello& hello) { hello.set_index(0); }),
              HasSubstr("has a trainer 0 already"));
  EXPECT_THAT(Say(simulation, Hello({}, 99)), HasSubstr("version 99"));
  ExpectTheJobIsUnharmed();
}

TEST_F(Strangers, APserverThatPserverZeroRefusesFailsWithTheReason) {
  Plan plan = VerifiedPlan(ModelPrograms({{{"w", {8}}}, Clip::kByGlobalNorm}),
                           {.pservers = "2", .min_block_elements = 4})
                  .value();
  Simulation simulation(plan, {});
  simulation.processes()[1].health = Simulation::Process::Health::kStopped;
  simulation.Settle();
  Say(simulation, Hello([&](proto::Hello& hello) {
        hello.set_fingerprint(plan.map.fingerprint);
        hello.set_from_pserver(true);
        hello.set_trainers(1);
      }));
  simulation.processes()[1].health = Simulation::Process::Health::kUnborn;
  simulation.Settle();
  EXPECT_THAT(std::string(simulation.pserver(1).outcome().value().message()),
              HasSubstr("refuses this process: the job has a pserver 1 already"));
}

TEST_F(Strangers, MalformedAndOversizedRecordsAreRefused) {
  Simulation& simulation = StartWithoutTrainerOne();
  EXPECT_THAT(Say(simulation, Record({.kind = Kind::kHello, .payload_bytes = int64_t{1} << 60})),
              HasSubstr("may have 4096"));
  for (const std::string& bytes :
       {Record({.kind = Kind::kHello, .payload_bytes = -1}),
        Record({.kind = Kind::kHello, .step = protocol::kVersion}, "\xff\xff\xff"),
        Record({.kind = Kind::kGradient, .size = 4}, std::string(16, 'A')),
        Hello() + Record({.kind = Kind::kOpen, .step = 1, .size = 1})}) {
    EXPECT_THAT(Say(simulation, bytes), HasSubstr("malformed or out of turn"));
  }
  Say(simulation, Record({Kind::kAbort}, "stop"));
  ExpectTheJobIsUnharmed();
}

Header RandomHeader(Dice& dice) {
  const auto field = [&] {
    if (dice.OneIn(8)) return std::numeric_limits<int64_t>::max();
    return dice.OneIn(8) ? std::numeric_limits<int64_t>::min() : dice.Below(7) - 1;
  };
  return {static_cast<Kind>(dice.Below(static_cast<int>(Kind::kReduced) + 2)),
          static_cast<int32_t>(field()),
          field(),
          field(),
          field(),
          dice.OneIn(8) ? field() : 0};
}

std::string RandomRecords(Dice& dice) {
  std::string bytes;
  for (int64_t left = dice.Size(2); left > 0; --left) {
    std::string payload(dice.OneIn(2) ? 0 : 4 * dice.Below(12), '\0');
    for (char& byte : payload) byte = static_cast<char>(dice.OneIn(4) ? dice.Below(256) : 0);
    bytes += Record(RandomHeader(dice), payload);
  }
  return bytes;
}

TEST_F(Strangers, NoiseNeverStopsAPserverOrChangesAWeight) {
  Simulation& simulation = StartWithoutTrainerOne();
  for (int round = 0; round < 300; ++round) Say(simulation, RandomRecords(simulation.dice()));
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
  EXPECT_THAT(Say(StartWithoutTrainerOne(), Record({Kind::kAskStatus})),
              HasSubstr("step 1: waiting 0 s for trainer 0, trainer 1"));
  ExpectTheJobIsUnharmed();
}

TEST_F(Strangers, AMemberCannotMakeThePserverHoldMoreThanThePlanAllows) {
  const auto fault = [&](const std::string& records) {
    Simulation& simulation = StartWithoutTrainerOne();
    Simulation::Link& link = simulation.Intrude(0);
    link.other->incoming = Hello() + Record({Kind::kJoin});
    simulation.Settle();
    simulation.pserver(0).Received(*link.other, protocol::BytesOf(records));
    return std::string(simulation.pserver(0).outcome().value_or(absl::OkStatus()).message());
  };
  EXPECT_THAT(fault(Record({.kind = Kind::kAskRows, .payload_bytes = 1 << 20})),
              HasSubstr("may have"));
  EXPECT_THAT(fault(Record({.kind = Kind::kState, .payload_bytes = 1 << 30})),
              HasSubstr("malformed"));
  std::string requests;
  const std::string request = Record({.kind = Kind::kAskRows});
  for (int count = 0; count < 2'200'000; ++count) requests += request;
  EXPECT_THAT(fault(requests), HasSubstr("does not take the answers"));
}

TEST_F(Strangers, CannotTakeOverAStreamWithoutItsIncarnation) {
  Simulation& simulation = StartWithoutTrainerOne();
  for (const int64_t guess : {0, 1}) {
    EXPECT_THAT(
        Say(simulation,
            Record(
                {.kind = Kind::kRejoin, .step = protocol::kVersion, .offset = 40, .size = guess})),
        HasSubstr("given up on this process"));
  }
  ExpectTheJobIsUnharmed();
}

// Under the sanitizers this also shows that no field leads outside a buffer.
TEST_F(Strangers, AMemberThatSendsNoiseEndsTheJobAndIsNamed) {
  const std::string opening = Hello() + Record({Kind::kJoin});
  for (int seed = 0; seed < 400; ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Dice dice(seed);
    Simulation& simulation = StartWithoutTrainerOne();
    Simulation::Link& link = simulation.Intrude(0);
    link.other->incoming = opening;
    simulation.Settle();
    if (dice.OneIn(2)) {
      link.other->incoming = Record({.kind = Kind::kOpen, .step = 1, .size = 1});
    }
    link.other->incoming += RandomRecords(dice);
    job_->Run();
    const absl::Status& outcome = *simulation.pserver(0).outcome();
    ASSERT_FALSE(outcome.ok());
    // An Abort's own text is passed on as it is.
    if (!absl::IsAborted(outcome) || link.incoming.find("bad message") != std::string::npos) {
      EXPECT_THAT(std::string(outcome.message()), HasSubstr("trainer 1"));
    }
  }
}

}  // namespace
}  // namespace blockmap::test

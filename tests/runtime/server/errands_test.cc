// What the pservers of a running job answer to errands: descriptions, resizes and copies.
#include <gmock/gmock.h>

#include "plan/map_json.h"
#include "tests/support/forged_frames.h"
#include "tests/support/plans.h"
#include "tests/support/scripted_job.h"

namespace blockmap::test {
namespace {

using ::testing::Each;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;

constexpr const char* kMalformed = "is malformed or out of turn";

// The job has taken one of its four steps when a test begins, and must end as if nobody had called.
class Errands : public ::testing::Test {
 protected:
  static Plan PlanOf(int64_t elements, int trainers) {
    return VerifiedPlan(ModelPrograms({{{.name = "w", .shape = {elements}, .initial_value = 1}}}),
                        {.pservers = "2", .trainers = trainers, .min_block_elements = 4})
        .value();
  }

  void SetUp() override {
    while (job_.transcript(0).seen.size() < 2 || job_.transcript(1).seen.size() < 2) {
      ASSERT_TRUE(job_.Step());
    }
  }
  void TearDown() override {
    job_.Run();
    ASSERT_EQ(job_.Failures(), "");
    EXPECT_THAT(job_.transcript(0).last.at("w"), Each(0.5));
    for (const Simulation::Process& process : job_.simulation().processes()) {
      EXPECT_THAT(process.epochs, IsEmpty());
    }
  }

  // Sends each of `parts` once the one before has been dealt with, and returns all the answers.
  std::string Ask(int pserver, const std::vector<std::string>& parts) {
    Simulation& simulation = job_.simulation();
    Simulation::Link& link = simulation.Intrude(pserver);
    link.other->incoming = ControlBytes("errand { ping_milliseconds: 100 }");
    for (const std::string& part : parts) {
      link.other->incoming += part;
      simulation.Settle();
    }
    return link.incoming;
  }

  std::string LayoutsTo(const std::string& target) const {
    wire::Layouts layouts;
    layouts.set_current(BlockMapJson(plan_.map));
    layouts.set_target(target);
    return layouts.SerializeAsString();
  }
  std::string Resize(const std::string& target, int epoch = 1) const {
    return ControlBytes(absl::StrCat("resize { epoch: ", epoch, " }"), LayoutsTo(target));
  }
  // Without a change it is what pserver 1 gets when another pserver is to be filled from it.
  std::string Stage(const std::string& layouts,
                    const std::function<void(wire::Stage&)>& change = {}) {
    wire::Control message;
    wire::Stage& stage = *message.mutable_stage();
    stage.set_pserver(1);
    *stage.mutable_epoch() = job_.simulation().pserver(1).membership().started();
    stage.set_first_layout(plan_.map.fingerprint);
    if (change) change(stage);
    return FrameBytes({.message_bytes = static_cast<uint32_t>(message.ByteSizeLong())},
                      message.SerializeAsString() + layouts);
  }

  const Plan plan_ = PlanOf(8, 2);
  const std::string same_layouts_ = LayoutsTo(BlockMapJson(plan_.map));
  const ScriptedStep step_ = {
      .gradients = {{"w", {{0.125}}}}, .rate = 1, .pause = std::chrono::milliseconds(100)};
  ScriptedJob job_{plan_, std::vector<Script>(2, {std::vector(4, step_)})};
};

TEST_F(Errands, ADescriptionIsGivenOnceAndTakesNoAttachment) {
  const std::string describe = ControlBytes("describe {}");
  EXPECT_THAT(Ask(1, {describe}), HasSubstr(BlockMapJson(plan_.map)));
  EXPECT_THAT(Ask(1, {describe, describe}), HasSubstr(kMalformed));
  EXPECT_THAT(Ask(1, {ControlBytes("describe {}", "more")}), HasSubstr(kMalformed));
}

TEST_F(Errands, AMalformedResizeIsRefused) {
  EXPECT_THAT(Ask(0, {ControlBytes("resize { epoch: 1 }", "\xff\xff\xff")}), HasSubstr(kMalformed));
  const std::string map = BlockMapJson(plan_.map);
  for (const std::string& broken : {std::string(), map.substr(0, map.size() / 2)}) {
    EXPECT_THAT(Ask(0, {Resize(broken)}), HasSubstr(ParseBlockMap(broken).status().message()));
  }
  EXPECT_THAT(Ask(0, {ControlBytes("resize { epoch: 1 }")}),
              HasSubstr(ParseBlockMap("").status().message()));
}

TEST_F(Errands, AResizeMustBeOfThisJobAndEpochAndGoToTheCoordinator) {
  const std::string map = BlockMapJson(plan_.map);
  EXPECT_THAT(Ask(0, {Resize(map, 2)}), HasSubstr("the job has changed meanwhile"));
  EXPECT_THAT(Ask(1, {Resize(map)}), HasSubstr("the job has changed meanwhile"));
  EXPECT_THAT(Ask(0, {Resize(BlockMapJson(PlanOf(8, 3).map))}), HasSubstr("counts of trainers"));
  EXPECT_THAT(Ask(0, {Resize(BlockMapJson(PlanOf(16, 2).map))}),
              HasSubstr("not of the job's model"));
  BlockMap moved = plan_.map;
  std::swap(moved.pservers[0], moved.pservers[1]);
  EXPECT_THAT(Ask(0, {Resize(BlockMapJson(moved))}), HasSubstr("must stay there"));
}

TEST_F(Errands, AMalformedStageIsRefused) {
  const auto answer = [&](const std::function<void(wire::Stage&)>& change) {
    return Ask(1, {Stage(same_layouts_, change)});
  };
  EXPECT_THAT(Ask(1, {Stage("")}), HasSubstr(kMalformed));
  EXPECT_THAT(Ask(1, {Stage("\xff\xff\xff")}), HasSubstr("the maps are malformed"));
  EXPECT_THAT(answer([](wire::Stage& stage) { stage.clear_epoch(); }), HasSubstr(kMalformed));
  EXPECT_THAT(answer([](wire::Stage& stage) { stage.mutable_epoch()->set_coordinator(7); }),
              HasSubstr(kMalformed));
  EXPECT_THAT(answer([](wire::Stage& stage) { stage.mutable_epoch()->set_number(2); }),
              HasSubstr("not in the coordinator's epoch"));
  EXPECT_THAT(answer([](wire::Stage& stage) { stage.mutable_epoch()->set_is_present(1, false); }),
              HasSubstr("it serves a job already"));
  EXPECT_THAT(answer([](wire::Stage& stage) { stage.set_pserver(-1); }),
              HasSubstr("it is pserver 1, not -1"));
  EXPECT_THAT(answer([](wire::Stage& stage) { stage.set_first_layout("other"); }),
              HasSubstr("it belongs to another job"));
}

TEST_F(Errands, OrdersAndAnswersOutOfTurnAreRefused) {
  for (const char* message :
       {"copy { is_last: true }", "settle { step: 1 }", "outcome {}", "fetched {}", "join {}"}) {
    EXPECT_THAT(Ask(1, {ControlBytes(message)}), HasSubstr(kMalformed)) << message;
  }
  const std::string last_copy = ControlBytes("copy { is_last: true }");
  EXPECT_THAT(Ask(1, {Stage(same_layouts_) + last_copy}), HasSubstr(kMalformed));
  EXPECT_THAT(Ask(1, {Stage(same_layouts_), ControlBytes("settle { step: 9 }"), last_copy}),
              HasSubstr(kMalformed));
}

TEST_F(Errands, AFetchMustLieWithinABlockOfACopyThatIsUnderWay) {
  const std::vector<Block>& blocks = plan_.map.variables[0].blocks;
  const int64_t first = std::ranges::find(blocks, 1, &Block::pserver)->offset_elements;
  const int64_t weight = std::ranges::find(plan_.map.persistables, "w", &Persistable::name) -
                         plan_.map.persistables.begin();
  const auto fetch = [&](int64_t persistable, int64_t start, int64_t count) {
    return Ask(1, {ControlBytes(absl::StrCat("fetch { epoch: 1 persistable: ", persistable,
                                             " first: ", start, " count: ", count, " }"))});
  };
  EXPECT_THAT(fetch(weight, first, 4), HasSubstr("the copy was called off"));
  ASSERT_THAT(Ask(1, {Stage(same_layouts_)}), Not(HasSubstr(kMalformed)));
  const std::vector<float> values(4, 0.875F);
  EXPECT_THAT(fetch(weight, first, 4),
              HasSubstr(std::string(reinterpret_cast<const char*>(values.data()), 16)));
  constexpr int64_t kHuge = std::numeric_limits<int64_t>::max();
  for (const auto& [persistable, start, count] :
       std::vector<std::array<int64_t, 3>>{{-1, first, 4},
                                           {kHuge, first, 4},
                                           {weight, first, 0},
                                           {weight, first, 5},
                                           {weight, first - 1, 2},
                                           {weight, kHuge, kHuge},
                                           {weight, -kHuge, kHuge}}) {
    EXPECT_THAT(fetch(persistable, start, count), HasSubstr(kMalformed)) << start << " " << count;
  }
}

TEST_F(Errands, NoiseNeverStopsTheJobOrChangesAWeight) {
  Dice dice(0);
  const auto noise = [&] { return RandomFrame([&] { return static_cast<int>(dice.Below(256)); }); };
  for (int round = 0; round < 300; ++round) {
    Ask(round % 2, {noise(), noise()});
    if (round % 4 == 0) Ask(1, {Stage(same_layouts_), noise(), noise()});
  }
  for (const int pserver : {0, 1}) {
    EXPECT_TRUE(job_.simulation().pserver(pserver).membership().is_in_force());
  }
}

}  // namespace
}  // namespace blockmap::test

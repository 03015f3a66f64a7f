// What a step does to the weights, in cases that parameter servers are known to get wrong.
#include <gmock/gmock.h>

#include <cmath>
#include <limits>

#include "tests/support/plans.h"
#include "tests/support/scripted_job.h"

namespace blockmap::test {
namespace {

using ::testing::DoubleNear;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Pointwise;

Plan PlanOf(const ModelSpec& spec, int pservers, int trainers, Mode mode = Mode::kSync) {
  return VerifiedPlan(ModelPrograms(spec), {.pservers = absl::StrCat(pservers),
                                            .trainers = trainers,
                                            .mode = mode,
                                            .min_block_elements = 2})
      .value();
}

ParameterSpec Ones(const std::string& name, const Shape& shape, bool is_table = false) {
  return {.name = name, .shape = shape, .is_table = is_table, .initial_value = 1};
}

TEST(Steps, EveryBlockStartsWithItsOwnParametersValue) {
  const Plan plan = PlanOf({{{.name = "emb", .shape = {8, 2}, .initial_value = 1},
                             {.name = "embedding_1.w_0", .shape = {14, 2}, .initial_value = 2},
                             {.name = "emb.block0", .shape = {30'001}, .initial_value = 3}}},
                           2, 1);
  EXPECT_EQ(RunScripts(plan, {{}}).seen[0], (Weights{{"emb", std::vector(16, 1.0)},
                                                     {"embedding_1.w_0", std::vector(28, 2.0)},
                                                     {"emb.block0", std::vector(30'001, 3.0)}}));
}

TEST(Steps, TheMeanOverTrainersIsTakenExactlyOnce) {
  const ScriptedStep step = {.gradients = {{"w", {{0.5}}}, {"t", {{0.5}, {1, 3}}}}, .rate = 1};
  for (const int trainers : {1, 2, 4}) {
    const Plan plan = PlanOf({{Ones("w", {6}), Ones("t", {4, 1}, true)}}, 2, trainers);
    const Weights last = RunScripts(plan, std::vector<Script>(trainers, {{step}})).last;
    EXPECT_THAT(last.at("w"), Each(0.5));
    EXPECT_THAT(last.at("t"), ElementsAre(1, 0.5, 1, 0.5));
  }
}

TEST(Steps, TrainersWeighAsMuchAsTheirSamples) {
  const Plan plan = PlanOf({{Ones("w", {6})}}, 2, 3);
  const auto script = [](int64_t samples, double gradient) {
    return Script{{{.gradients = {{"w", {{gradient}}}}, .samples = samples, .rate = 1}}};
  };
  EXPECT_THAT(RunScripts(plan, {script(3, 4), script(0, 100), script(1, 8)}).last.at("w"),
              Each(1 - (3 * 4 + 8) / 4));
}

TEST(Steps, ARateOfZeroFromTheTrainerStopsTheWeights) {
  std::vector<ScriptedStep> steps(6, {.gradients = {{"w", {{1}}}}});
  steps[0].rate = 0.25;
  steps[3].rate = 0;
  const Transcript transcript = RunScripts(PlanOf({{Ones("w", {6})}}, 2, 2), {{steps}, {steps}});
  EXPECT_THAT(transcript.rates, ElementsAre(0.25, 0.25, 0.25, 0, 0, 0));
  for (int step = 0; step <= 6; ++step) {
    EXPECT_THAT(transcript.seen[step].at("w"), Each(1 - 0.25 * std::min(step, 3)));
  }
}

// The model's rate in step s is 0.1 / (s + 1).
TEST(Steps, AScheduleAdvancesOnceAStepWhateverTheBlocksAndTrainers) {
  const Plan plan = PlanOf(
      {.parameters = {Ones("a", {9}), Ones("b", {4, 2}), Ones("c", {5})}, .scheduled = true}, 2, 2);
  const std::vector<ScriptedStep> steps(3, {.gradients = {{"a", {{1}}}}});
  const Transcript transcript = RunScripts(plan, {{steps}, {steps}});
  EXPECT_THAT(transcript.rates, ElementsAre(0.1F / 2, 0.1F / 3, 0.1F / 4));
  EXPECT_THAT(transcript.last.at("a"), Each(1 - 0.1F / 2 - 0.1F / 3 - 0.1F / 4));
  EXPECT_THAT(transcript.last.at("step"), ElementsAre(4));
}

TEST(Steps, InAsyncModeEveryPushIsAStepOfTheScheduleOnEveryPserver) {
  const Plan plan = PlanOf({.parameters = {Ones("w", {9})}, .scheduled = true}, 3, 2, Mode::kAsync);
  ASSERT_EQ(plan.map.variables[0].blocks.size(), 3);
  const std::vector<ScriptedStep> steps(20, {.gradients = {{"w", {{1}}}}});
  float expected = 1;
  for (int step = 1; step <= 40; ++step) expected -= 0.1F / static_cast<float>(step + 1);
  EXPECT_THAT(RunScripts(plan, {{steps}, {steps}}).last.at("w"), Each(expected));
}

// The model divides each gradient by the global norm.
TEST(Steps, TheGlobalNormIsOfAllBlocksOfTheCombinedGradient) {
  const ModelSpec spec = {{Ones("w", {4}), Ones("t", {6, 1}, true)}, Clip::kByGlobalNorm};
  const ScriptedStep first = {.gradients = {{"w", {{2, 0, 0, 9}}}, {"t", {{3, 5}, {5, 5}}}},
                              .rate = 1};
  const ScriptedStep second = {.gradients = {{"w", {{0, 4, 0, -5}}}}, .rate = 1};
  const Weights last = RunScripts(PlanOf(spec, 3, 2), {{{first}}, {{second}}}).last;
  EXPECT_THAT(last.at("w"), Pointwise(DoubleNear(1e-6), {0.8, 0.6, 1.0, 0.6}));
  EXPECT_THAT(last.at("t"), Pointwise(DoubleNear(1e-6), {1.0, 1.0, 1.0, 1.0, 1.0, 0.2}));
}

TEST(Steps, IdsOnOnePserverAndThenNoIdsEndTheStepOnAll) {
  const Plan plan = PlanOf({{Ones("t", {6, 1}, true)}}, 3, 1);
  ASSERT_EQ(Layout(plan.map), "\nt: 0+2@0 2+2@1 4+2@2\n");
  ScriptedJob job(plan, {{{{.gradients = {{"t", {{1, 2, 4}, {1, 0, 1}}}}, .rate = 1}, {}}}});
  job.Run();
  EXPECT_THAT(job.transcript(0).last.at("t"), ElementsAre(-1, -4, 1, 1, 1, 1));
  for (int index = 0; index < 3; ++index) EXPECT_EQ(job.simulation().server(index).steps(), 2);
}

TEST(Steps, AGradientThatIsNotFiniteIsNamedByEveryProcess) {
  const Plan plan = PlanOf({{Ones("w", {6}), Ones("t", {4, 1}, true)}}, 2, 2);
  for (const double bad : {std::nan(""), -std::numeric_limits<double>::infinity()}) {
    for (const std::string name : {"w", "t"}) {
      ScriptedJob job(plan, {{{{}, {}}}, {{{}, {.gradients = {{name, {{bad}, {3}}}}}}}});
      job.Run();
      for (const Simulation::Process& process : job.simulation().processes()) {
        EXPECT_THAT(std::string(process.node->outcome()->message()),
                    HasSubstr("the gradient of '" + name +
                              "' from trainer 1 is NaN or infinite in step 2"));
      }
    }
  }
}

TEST(Steps, AGpuThatFailsEndsTheJobAndIsNamed) {
  const Plan plan = PlanOf({{Ones("w", {6})}}, 2, 1);
  ScriptedJob job(plan, {{{{}}}}, {.on_gpu = true});
  job.simulation().gpu(1).free_bytes = 0;
  job.Run();
  EXPECT_THAT(job.Failures(), HasSubstr("trainer 0: pserver 1: cannot get GPU memory\n"));
}

std::vector<double> Noise(Dice& dice, int64_t count) {
  std::vector<double> values(count);
  for (double& value : values) value = static_cast<double>(dice.Below(2001) - 1000) / 977;
  return values;
}

std::vector<Script> NoisyScripts(const ModelSpec& spec, int trainers, Dice& dice) {
  std::vector<Script> scripts(trainers, {std::vector<ScriptedStep>(3)});
  for (Script& script : scripts) {
    for (ScriptedStep& step : script.steps) {
      step.samples = 1 + dice.Below(7);
      for (const ParameterSpec& each : spec.parameters) {
        ScriptedGradient& gradient = step.gradients[each.name];
        gradient.ids.resize(each.is_table ? 2 + dice.Below(20) : 0);
        for (int64_t& id : gradient.ids) id = dice.Below(each.shape[0]);
        gradient.values = Noise(dice, each.is_table ? std::ssize(gradient.ids) * each.shape[1]
                                                    : *ElementCount(each.shape));
      }
    }
  }
  return scripts;
}

TEST(Steps, RandomModelsGiveTheSameBitsOnEveryLayoutAndDevice) {
  for (int seed = 0; seed < 150 && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Dice dice(seed);
    ModelSpec spec = RandomModel(dice);
    spec.parameters.resize(std::min<size_t>(spec.parameters.size(), 4));
    for (ParameterSpec& each : spec.parameters) {
      if (each.optimizer == "mystery") each.optimizer = "sgd";
      each.shape.resize(std::min<size_t>(each.shape.size(), 2));
      if (each.shape.size() == 1) each.shape = {dice.Size(12)};
      if (each.shape.size() == 2) each.shape = {dice.Size(5), dice.Size(10)};
    }
    ProgramPair programs = ModelPrograms(spec);
    for (Op& op : programs.main.top().ops) {
      if (op.type == "clip_by_norm") op.attrs.push_back(FloatAttr("max_norm", 0.5));
      if (op.type.ends_with("momentum")) op.attrs.push_back(FloatAttr("mu", 0.9F));
    }
    TranspileOptions options = RandomOptions(dice);
    options.pservers = absl::StrCat(2 + dice.Below(4));
    options.mode = Mode::kSync;
    options.trainers = 1 + static_cast<int>(dice.Below(3));
    const std::vector<Script> scripts = NoisyScripts(spec, options.trainers, dice);
    const Transcript alone =
        RunScripts(VerifiedPlan(programs, {.trainers = options.trainers}).value(), scripts, {seed});
    const Transcript spread = RunScripts(VerifiedPlan(programs, options).value(), scripts,
                                         {.seed = seed, .on_gpu = seed % 2 == 1});
    EXPECT_TRUE(spread.seen == alone.seen);
    EXPECT_TRUE(spread.last == alone.last);
    EXPECT_TRUE(alone.seen.front() != alone.seen.back());
  }
}

}  // namespace
}  // namespace blockmap::test

// An update that leaves a NaN or a new infinity ends the job, and no checkpoint holds its step.
#include <gmock/gmock.h>

#include <array>
#include <cmath>
#include <limits>

#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/reader.h"
#include "tests/support/emulated_gpu.h"
#include "tests/support/locations.h"
#include "tests/support/plans.h"
#include "tests/support/scripted_job.h"

namespace blockmap::test {
namespace {

using kernels::Opcode;
using ::testing::AllOf;
using ::testing::HasSubstr;

Plan PlanWith(const std::string& optimizer, int trainers, Mode mode) {
  const ModelSpec spec = {
      {{.name = "w", .shape = {6}, .optimizer = optimizer},
       {.name = "t", .shape = {4, 1}, .optimizer = optimizer, .is_table = true}}};
  return VerifiedPlan(
             ModelPrograms(spec),
             {.pservers = "2", .trainers = trainers, .mode = mode, .min_block_elements = 2})
      .value();
}

// Only the last element gets it, so only the last pserver has a fault.
ScriptedStep StepWith(const std::string& name, double gradient, double rate) {
  const ScriptedGradient last =
      name == "t" ? ScriptedGradient{{gradient}, {3}} : ScriptedGradient{{0, 0, 0, 0, 0, gradient}};
  return {.gradients = {{name, last}}, .rate = rate};
}

TEST(NotFinite, AnOverflowInTheLastStepIsNamedAndNeverSaved) {
  const ScratchFolder scratch;
  for (int seed = 0; seed < 48 && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    const std::string name = seed % 2 == 0 ? "w" : "t";
    const Plan plan = PlanWith("sgd", 1, seed / 2 % 2 == 0 ? Mode::kSync : Mode::kAsync);
    SimulationOptions options = {.seed = seed, .on_gpu = seed / 4 % 2 == 0};
    const bool saves = seed / 8 % 3 != 0;
    if (saves)
      options.checkpoints = {.folder = scratch / absl::StrCat(seed), .every = 1, .keep = 1};
    Script script = {{StepWith(name, 1, 1), StepWith(name, 1, 1), StepWith(name, 1e30, 1e30)}};
    script.steps.back().pause = std::chrono::milliseconds(500);
    ScriptedJob job(plan, {script}, options);
    job.Run();
    for (const Simulation::Process& process : job.simulation().processes()) {
      EXPECT_THAT(std::string(process.node->outcome()->message()),
                  HasSubstr("the update made '" + name + "' NaN or infinite in step 3"));
    }
    if (!saves) continue;
    const std::filesystem::path& folder = options.checkpoints.folder;
    const std::vector<checkpoint::Label> labels = checkpoint::List(folder).value();
    ASSERT_EQ(labels.size(), 1);
    EXPECT_LT(checkpoint::ReadManifest(folder / labels[0].Text())->step, 3);
  }
}

TEST(NotFinite, TheSaveThatIsUnderWayIsFinishedFirst) {
  const ScratchFolder scratch;
  for (int seed = 0; seed < 40 && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    const Plan plan = PlanWith("sgd", 1, Mode::kSync);
    // On the first pserver, on the last, or on both.
    const std::array<std::vector<double>, 3> gradients = {
        {{1e30, 0, 0, 0, 0, 0}, {0, 0, 0, 0, 0, 1e30}, {1e30}}};
    const ScriptedStep bad = {.gradients = {{"w", {gradients.at(seed % 3)}}}, .rate = 1e30};
    const std::filesystem::path folder = scratch / absl::StrCat(seed);
    ScriptedJob job(plan, {{{{}, {}, bad}}},
                    {.seed = seed,
                     .checkpoints = {.folder = folder, .every = 2},
                     .disk_time = std::chrono::milliseconds(300)});
    job.Run();
    EXPECT_THAT(job.Failures(), HasSubstr("trainer 0: the update made 'w' NaN or infinite"));
    const std::vector<checkpoint::Label> labels = checkpoint::List(folder).value();
    ASSERT_EQ(labels.size(), 1);
    EXPECT_EQ(checkpoint::ReadManifest(folder / labels[0].Text())->step, 2);
  }
}

// Adam's second moment overflows, and that stops the weight for ever without making it infinite.
TEST(NotFinite, OptimizerStateCountsToo) {
  const Plan plan = PlanWith("adam", 2, Mode::kSync);
  for (const bool on_gpu : {false, true}) {
    for (const std::string name : {"w", "t"}) {
      const Script script = {{StepWith(name, 1e30, 0.1)}};
      ScriptedJob job(plan, {script, script}, {.on_gpu = on_gpu});
      job.Run();
      EXPECT_THAT(job.Failures(), AllOf(HasSubstr("the optimizer's state of '" + name +
                                                  "', NaN or infinite in step 1"),
                                        ::testing::Not(HasSubstr(".block"))));
    }
  }
}

// Whether `steps` have a fault on an array that is all ones but for `odd` at one place.
template <typename T>
bool HasFault(kernels::Device& device, size_t place, T odd,
              const std::vector<kernels::Instruction>& steps) {
  std::vector<T> values(3001, 1);
  values[place] = odd;
  const std::span<std::byte> bytes = std::as_writable_bytes(std::span(values));
  device.Upload({&bytes, 1});
  const kernels::Operand operand = {kernels::Operand::Place::kByElement, true, values.data()};
  const kernels::Kernel kernel = {steps.data(), static_cast<int>(steps.size()), &operand, 1,
                                  sizeof(T) == 8};
  const kernels::Task task = {.kernel = &kernel, .end = std::ssize(values)};
  return device.Run({&task, 1}, {}).has_value();
}

template <typename T>
void CheckWhatIsAFault(bool on_gpu, size_t place) {
  const auto has_fault = [&](T odd, const std::vector<kernels::Instruction>& steps) {
    EmulatedGpu gpu;
    return HasFault(*(on_gpu ? kernels::MakeGpuDevice(gpu) : kernels::MakeCpuDevice(1)), place, odd,
                    steps);
  };
  const auto times = [](double factor) {
    return kernels::Instruction{Opcode::kTimes, {}, 0, {factor}};
  };
  constexpr T kInfinity = std::numeric_limits<T>::infinity();
  constexpr T kMax = std::numeric_limits<T>::max();
  EXPECT_FALSE(has_fault(kMax, {times(1)}));
  EXPECT_TRUE(has_fault(kMax, {times(2)}));
  EXPECT_TRUE(has_fault(-kMax, {times(2)}));
  EXPECT_FALSE(has_fault(kMax, {times(2), {Opcode::kClip, {}, 0, {-1, 1}}}));
  EXPECT_FALSE(has_fault(-kInfinity, {times(2)}));
  EXPECT_TRUE(has_fault(-kInfinity, {times(0)}));
  // The infinity that is held excuses none beside it.
  EXPECT_TRUE(has_fault(-kInfinity, {times(kMax), times(2)}));
  EXPECT_TRUE(has_fault(std::numeric_limits<T>::quiet_NaN(), {times(1)}));
}

TEST(NotFinite, AnInfinityThatThePassFindsOrTakesBackIsNoFault) {
  for (const bool on_gpu : {false, true}) {
    for (const size_t place : {0, 1500, 3000}) {
      SCOPED_TRACE(absl::StrCat(on_gpu ? "GPU" : "CPU", " at ", place));
      CheckWhatIsAFault<float>(on_gpu, place);
      CheckWhatIsAFault<double>(on_gpu, place);
    }
  }
}

}  // namespace
}  // namespace blockmap::test

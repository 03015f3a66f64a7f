#include "tests/support/marked_scripts.h"

#include <gtest/gtest.h>

#include <cmath>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/reader.h"

namespace blockmap::test {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;

constexpr int kMaxTrainers = 4;
constexpr int kTableRows = 12;
constexpr int kTableWidth = 2;

}  // namespace

// The values of `w` are large enough to be lent to a link rather than copied.
ModelSpec MarkedModel(const std::string& optimizer, Clip clip) {
  return {{{.name = "w", .shape = {9, 64}, .optimizer = optimizer, .initial_value = 1},
           {.name = "b", .shape = {3}, .initial_value = 1},
           {.name = "t", .shape = {kTableRows, kTableWidth}, .is_table = true, .initial_value = 1}},
          clip};
}

const Plan& MarkedPlans::For(int64_t pservers, int64_t trainers) {
  auto [found, is_new] = plans_.try_emplace({pservers, trainers});
  if (is_new) {
    found->second = VerifiedPlan(programs_, {.pservers = absl::StrCat(pservers),
                                             .trainers = static_cast<int>(trainers),
                                             .mode = mode_,
                                             .min_block_elements = trainers % 2 == 0 ? 4 : 8192,
                                             .loss_reduction = LossReduction::kSum})
                        .value();
  }
  return found->second;
}

const Plan& MarkedPlans::Any(Dice& dice) {
  const int64_t pservers = 1 + dice.Below(4);
  return For(pservers, 1 + dice.Below(kMaxTrainers));
}

double Mark(int rank, size_t step) {
  return std::ldexp(2, static_cast<int>(rank * kMaxSteps + step));
}

std::vector<Script> RandomScripts(Dice& dice, int trainers) {
  std::vector<Script> scripts(trainers);
  for (int rank = 0; rank < trainers; ++rank) {
    scripts[rank].awaits_others = rank == 0 || dice.OneIn(2);
    scripts[rank].steps.resize(dice.Below(kMaxSteps + 1));
    for (size_t index = 0; ScriptedStep & step : scripts[rank].steps) {
      const std::vector<double> gradient = {-Mark(rank, index++)};
      step = {.gradients = {{"w", {gradient}}, {"b", {gradient}}, {"t", {gradient}}},
              .samples = dice.Below(6),
              .rate = 1,
              .pause = dice.OneIn(30) ? seconds(3) : milliseconds(dice.OneIn(4) ? 50 : 0)};
      for (int64_t id = 0; id < kTableRows; ++id) {
        if (dice.OneIn(3)) step.gradients["t"].ids.push_back(id);
      }
    }
  }
  return scripts;
}

Weights WeightsAfter(const std::vector<Script>& scripts, size_t steps) {
  double w = 1;
  double b = 1;
  std::vector<double> table(size_t{kTableRows} * kTableWidth, 1);
  for (int rank = 0; rank < std::ssize(scripts); ++rank) {
    for (size_t index = 0; index < std::min(steps, scripts[rank].steps.size()); ++index) {
      const ScriptedStep& step = scripts[rank].steps[index];
      if (step.samples == 0) continue;
      if (!step.gradients.at("w").is_skipped) w += Mark(rank, index);
      if (!step.gradients.at("b").is_skipped) b += Mark(rank, index);
      if (step.gradients.at("t").is_skipped) continue;
      for (const int64_t id : step.gradients.at("t").ids) {
        for (int column = 0; column < kTableWidth; ++column) {
          table[id * kTableWidth + column] += Mark(rank, index);
        }
      }
    }
  }
  return {{"w", std::vector(size_t{9} * 64, w)}, {"b", std::vector(3, b)}, {"t", table}};
}

void ExpectSyncSights(ScriptedJob& job, const std::vector<Script>& scripts) {
  for (int rank = 0; rank < std::ssize(scripts); ++rank) {
    const std::vector<Weights>& seen = job.transcript(rank).seen;
    for (size_t step = 0; step < seen.size(); ++step) {
      ASSERT_EQ(seen[step], WeightsAfter(scripts, step)) << "trainer " << rank << ", step " << step;
    }
  }
}

void ExpectLastWeights(ScriptedJob& job, const std::vector<Script>& scripts) {
  for (int rank = 0; rank < std::ssize(scripts); ++rank) {
    if (!scripts[rank].awaits_others) continue;
    for (const auto& [name, values] : WeightsAfter(scripts, kMaxSteps)) {
      ASSERT_EQ(job.transcript(rank).last.at(name), values) << name;
    }
  }
}

void ExpectAllApplied(ScriptedJob& job, const std::vector<Script>& scripts) {
  ASSERT_EQ(job.Failures(), "");
  for (int rank = 0; rank < std::ssize(scripts); ++rank) {
    ASSERT_EQ(job.transcript(rank).seen.size(), scripts[rank].steps.size() + 1);
  }
  ExpectLastWeights(job, scripts);
}

std::vector<SavedMoment> ReadCheckpoints(const std::filesystem::path& folder) {
  std::vector<SavedMoment> moments;
  const std::vector<checkpoint::Label> labels = checkpoint::List(folder).value();
  for (const checkpoint::Label& label : labels) {
    const checkpoint::Manifest manifest = checkpoint::ReadManifest(folder / label.Text()).value();
    checkpoint::Reader reader(folder / label.Text(), manifest);
    SavedMoment& moment = *moments.emplace(moments.begin());
    for (const checkpoint::SavedTrainer& trainer : manifest.trainers) {
      moment.steps.push_back(trainer.steps);
      int64_t& state = moment.states.emplace_back();
      if (trainer.file < 0) continue;
      const std::string notes = reader.ReadTensors(trainer.file)->notes();
      EXPECT_TRUE(notes.empty() || absl::SimpleAtoi(absl::StripPrefix(notes, "after "), &state));
    }
    for (const auto& [name, initial] : WeightsAfter({}, 0)) {
      std::vector<float> values(initial.size());
      EXPECT_EQ(
          reader.Read(manifest.tensors.at(name), 0, std::as_writable_bytes(std::span(values))),
          absl::OkStatus());
      moment.weights[name].assign(values.begin(), values.end());
    }
  }
  return moments;
}

Weights WeightsAfter(std::vector<Script> scripts, const std::vector<int64_t>& steps) {
  for (size_t rank = 0; rank < scripts.size(); ++rank) scripts[rank].steps.resize(steps.at(rank));
  return WeightsAfter(scripts, kMaxSteps);
}

}  // namespace blockmap::test

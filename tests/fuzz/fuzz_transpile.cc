// A libFuzzer target: any pair of programs is refused, or gives a plan that can be read back.
// An input is a byte of options, the main program, kSeparator and the startup program.
#include <algorithm>
#include <optional>

#include "absl/strings/str_split.h"
#include "base/files.h"
#include "base/log.h"
#include "base/status.h"
#include "plan/codec/codec.h"
#include "plan/program/print.h"
#include "tests/support/damage.h"
#include "tests/support/locations.h"
#include "transpiler/pipeline.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t most);

namespace blockmap::test {
namespace {

constexpr absl::string_view kSeparator = "<startup>";

std::optional<ProgramPair> Decode(absl::string_view input) {
  if (input.empty()) return std::nullopt;
  const std::pair<absl::string_view, absl::string_view> parts =
      absl::StrSplit(input.substr(1), absl::MaxSplits(kSeparator, 1));
  absl::StatusOr<Program> main = ParseProgram(parts.first);
  absl::StatusOr<Program> startup = ParseProgram(parts.second);
  if (!main.ok() || !startup.ok()) return std::nullopt;
  return ProgramPair{*std::move(main), *std::move(startup)};
}

std::vector<std::string> FixtureInputs() {
  std::vector<std::string> inputs;
  for (const auto& folder :
       std::filesystem::directory_iterator(SourcePath("tests/fixtures/programs"))) {
    for (const std::string extension : {".pb", ".txt", ".json"}) {
      const auto main = ReadFile(folder.path() / ("main" + extension));
      const auto startup = ReadFile(folder.path() / ("startup" + extension));
      if (main.ok() && startup.ok()) {
        inputs.push_back(absl::StrCat("3", *main, kSeparator, *startup));
      }
    }
  }
  std::ranges::sort(inputs);
  return inputs;
}

void Check(const ProgramPair& programs, unsigned bits, Mode mode) {
  TranspileOptions options{.pservers = absl::StrCat(1 + bits % 4), .trainers = 2, .mode = mode};
  if ((bits & 4U) != 0) options.policy = Policy::kRoundRobin;
  if ((bits & 8U) != 0) options.min_block_elements = 1;
  if ((bits & 16U) != 0) options.loss_reduction = LossReduction::kMean;
  if ((bits & 96U) == 64U) options.target = Target::kFluid18;
  if (bits >= 0xF0) options.pserver_memory_bytes = 100'000;
  const absl::StatusOr<Plan> plan = MakePlan(programs.main, programs.startup, options);
  CHECK(plan.ok() || absl::IsInvalidArgument(plan.status()));
  if (!plan.ok() || !CheckOwnPlan(*plan).ok()) return;
  CHECK(!ProgramText(plan->trainers[0].main).empty());
  ForEachProgram(*plan, [](const std::string&, const Program& program) {
    CHECK(ParseProgram(SerializeProgram(program)).ok());
  });
}

size_t Mutate(uint8_t* data, size_t size, size_t most, unsigned seed) {
  static const std::vector<std::string> kFixtures = FixtureInputs();
  std::mt19937_64 random(seed);
  if (random() % 8 == 0) return LLVMFuzzerMutate(data, size, most);
  std::optional<ProgramPair> programs = Decode({reinterpret_cast<const char*>(data), size});
  std::string input = kFixtures[random() % kFixtures.size()];
  if (programs && programs->main.pir != nullptr && random() % 64 != 0) {
    input = DamageJson(random, {reinterpret_cast<const char*>(data), size});
  } else if (programs && programs->startup.pir == nullptr && random() % 64 != 0) {
    Damage(random, *programs);
    input = absl::StrCat(" ", SerializeProgram(programs->main), kSeparator,
                         SerializeProgram(programs->startup));
    input[0] = static_cast<char>(random());
  }
  if (input.size() > most) return size;
  std::ranges::copy(input, data);
  return input.size();
}

}  // namespace
}  // namespace blockmap::test

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  return blockmap::test::Mutate(data, size, most, seed);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const auto programs = blockmap::test::Decode({reinterpret_cast<const char*>(data), size});
  if (!programs) return 0;
  blockmap::test::Check(*programs, data[0], blockmap::Mode::kSync);
  blockmap::test::Check(*programs, data[0], blockmap::Mode::kAsync);
  return 0;
}

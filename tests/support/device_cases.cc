#include "tests/support/device_cases.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <limits>
#include <random>
#include <vector>

namespace blockmap::test {
namespace {

using kernels::Domain;
using kernels::Opcode;
using Place = kernels::Operand::Place;

struct StepFacts {
  const char* name;
  Opcode opcode;
  int operands;
};

#define BLOCKMAP_FACTS(Name) StepFacts{#Name, Opcode::k##Name, kernels::maths::Name::kOperands},
constexpr std::array kSteps = {BLOCKMAP_FOR_EACH_STEP(BLOCKMAP_FACTS)};
#undef BLOCKMAP_FACTS
static_assert(kSteps.size() * 6 <= kDeviceCaseSeeds);

constexpr int kGuardElements = 8;

bool CallsTheLibrary(Opcode opcode) {
  return (opcode >= Opcode::kExp && opcode <= Opcode::kSigmoid) || opcode == Opcode::kPow ||
         opcode == Opcode::kFtrlOfAnyPower || opcode == Opcode::kNadamDirection;
}

// Several blocks of one step, type and domain, at odd sizes.
template <typename T>
class Case {
 public:
  Case(int seed, const StepFacts& step, Domain domain)
      : random_(seed), step_(step), domain_(domain) {
    const bool is_large = Below(30) == 0;
    for (int64_t left = is_large ? 1 : Size(4); left > 0; --left) {
      AddBlock(is_large ? 700 : Size(6), is_large ? 1001 : Size(10));
    }
  }

  // All that the device has made, as numbers. Each run adds the fault that it has found.
  std::vector<double> RunOn(kernels::Device& device) {
    device.Upload(arrays_);
    std::vector<kernels::ExactSum> totals(2);
    std::vector<double> results;
    const auto run = [&](const std::vector<kernels::Task>& tasks) {
      const kernels::Fault fault = device.Run(tasks, totals).value_or(kernels::Fault{99});
      results.insert(results.end(), {static_cast<double>(fault.task), 1.0 * fault.operand});
    };
    run(first_tasks_);
    run(last_tasks_);
    results.insert(results.end(), {totals[0].Value(), totals[1].Value()});
    for (const Block& block : blocks_) Collect(device, block, results);
    for (size_t index = blocks_.size() / 2; index < blocks_.size(); ++index) {
      for (std::vector<T>& gradient : blocks_[index].gradients) {
        if (!gradient.empty()) gradient.back() = std::numeric_limits<T>::infinity();
      }
    }
    run(last_tasks_);
    return results;
  }

 private:
  struct Block {
    int64_t rows = 0;
    int64_t width = 0;
    std::vector<std::vector<T>> arrays;  // Each ends in guards. The first is published.
    std::vector<std::vector<T>> gradients;
    std::vector<std::vector<int64_t>> gradient_rows;
    std::vector<int64_t> touched_rows;
    std::vector<kernels::Source> sources;
    std::vector<kernels::Operand> operands;
    std::vector<kernels::Instruction> instructions;
    kernels::Kernel kernel;
  };

  int64_t Below(int64_t end) { return static_cast<int64_t>(random_() % end); }
  int64_t Size(int bits) { return 1 + Below(int64_t{1} << Below(bits + 1)); }
  T Fraction() { return static_cast<T>(1 + Below(999)) / 1000; }

  std::vector<T> Values(int64_t count, T least) {
    std::vector<T> values(count);
    uint64_t state = random_();
    for (T *value = values.data(), *end = value + count; value != end; ++value) {
      state = state * 6364136223846793005 + 1;
      *value = least + static_cast<T>(state >> 54) / 997;
    }
    return values;
  }

  void AddSources(Block& block) {
    for (int64_t left = Size(3); left > 0; --left) {
      std::vector<int64_t>& rows = block.gradient_rows.emplace_back();
      for (int64_t row = 0; row < block.rows; ++row) {
        if (domain_ == Domain::kDense || Below(3) == 0) rows.push_back(row);
      }
      block.touched_rows.insert(block.touched_rows.end(), rows.begin(), rows.end());
      block.sources.push_back(
          {block.gradients.emplace_back(Values(std::ssize(rows) * block.width, -0.25)).data(),
           domain_ == Domain::kDense ? nullptr : rows.data(), std::ssize(rows), Fraction()});
    }
    std::ranges::sort(block.touched_rows);
    block.touched_rows.erase(std::unique(block.touched_rows.begin(), block.touched_rows.end()),
                             block.touched_rows.end());
  }

  void AddInstructions(Block& block) {
    // Some temporaries have an index beyond those that a GPU's thread keeps.
    block.operands.resize(Below(4) == 0 ? 20 : 2);
    const auto gradient = static_cast<uint8_t>(block.operands.size() - 1);
    const auto add_array = [&](Place place) {
      T* memory =
          block.arrays.emplace_back(Values(block.rows * block.width + kGuardElements, 0.5)).data();
      if (Below(4) == 0) {
        memory[Below(block.rows * block.width)] = -std::numeric_limits<T>::infinity();
      }
      arrays_.push_back(std::as_writable_bytes(std::span(memory, block.rows * block.width)));
      block.operands.push_back({place, true, memory});
      return static_cast<uint8_t>(block.operands.size() - 1);
    };
    kernels::Instruction step = {step_.opcode, {add_array(Place::kByElement), gradient}};
    for (int i = 2; i < step_.operands; ++i) step.operands[i] = add_array(Place::kByElement);
    for (double& constant : step.constants) constant = Fraction();
    const uint8_t spill = add_array(Place::kByPosition);
    block.instructions = {{Opcode::kCombine, {gradient}}, step, {Opcode::kCopy, {spill, gradient}}};
    if (domain_ != Domain::kDense) {
      block.instructions.push_back({Opcode::kPresent, {0}});
      block.instructions.push_back({Opcode::kAdd, {spill, spill, 0}});
    }
    if (Below(2) == 0) {
      block.instructions.push_back({Opcode::kSum, {gradient}, 0});
      block.instructions.push_back({Opcode::kSumOfSquares, {spill}, 1});
    }
  }

  void AddBlock(int64_t rows, int64_t width) {
    Block& block = blocks_.emplace_back(Block{rows, width});
    AddSources(block);
    AddInstructions(block);
    const bool has_rows = domain_ != Domain::kDense || IsSum(block.instructions.back().opcode);
    block.kernel = {block.instructions.data(),
                    static_cast<int>(block.instructions.size()),
                    block.operands.data(),
                    static_cast<int>(block.operands.size()),
                    sizeof(T) == 8,
                    domain_,
                    has_rows ? width : 1};
    const int64_t positions =
        (domain_ == Domain::kTouchedRows ? std::ssize(block.touched_rows) : rows) * width;
    const int64_t cut = kernels::CutBefore(Below(positions + 1), block.kernel.row_elements);
    const auto task = [&](int64_t begin, int64_t end) {
      return kernels::Task{&block.kernel,
                           block.sources.data(),
                           static_cast<int>(block.sources.size()),
                           block.touched_rows.data(),
                           begin,
                           end,
                           block.arrays[0].data()};
    };
    first_tasks_.push_back(task(0, cut));
    last_tasks_.push_back(task(cut, positions));
  }

  static void Collect(kernels::Device& device, const Block& block, std::vector<double>& results) {
    const auto bytes_of = [](const std::vector<T>& values) {
      return reinterpret_cast<const std::byte*>(values.data());
    };
    results.insert(results.end(), block.arrays[0].begin(), block.arrays[0].end());
    const size_t row_bytes = block.width * sizeof(T);
    for (const std::vector<T>& array : block.arrays) {
      std::vector<T> values = array;
      auto* const out = reinterpret_cast<std::byte*>(values.data());
      device.Read({bytes_of(array), block.rows * row_bytes}, out);
      results.insert(results.end(), values.begin(), values.end());
      device.GatherRows(bytes_of(array), block.gradient_rows[0], static_cast<int64_t>(row_bytes),
                        out);
      results.insert(results.end(), values.data(), values.data() + block.gradients[0].size());
    }
  }

  std::mt19937_64 random_;
  const StepFacts& step_;
  const Domain domain_;
  std::deque<Block> blocks_;
  std::vector<std::span<std::byte>> arrays_;
  std::vector<kernels::Task> first_tasks_;
  std::vector<kernels::Task> last_tasks_;
};

}  // namespace

std::string FirstDifference(kernels::Device& expected, kernels::Device& actual, int seed,
                            double library_error) {
  const StepFacts& step = kSteps[seed / 6 % kSteps.size()];
  const auto domain = static_cast<Domain>(seed % 3);
  const auto run = [&](kernels::Device& device) {
    return seed % 2 == 0 ? Case<float>(seed, step, domain).RunOn(device)
                         : Case<double>(seed, step, domain).RunOn(device);
  };
  const std::vector<double> wanted = run(expected);
  const std::vector<double> got = run(actual);
  if (!actual.failure().empty()) return actual.failure();
  if (std::memcmp(wanted.data(), got.data(), wanted.size() * sizeof(double)) == 0) return "";
  const double error = CallsTheLibrary(step.opcode) ? library_error : 0;
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (got[i] == wanted[i] || (std::isnan(got[i]) && std::isnan(wanted[i])) ||
        std::abs(got[i] - wanted[i]) <= error * (1 + std::abs(wanted[i]))) {
      continue;
    }
    return std::string(step.name) + ", seed " + std::to_string(seed) + ": result " +
           std::to_string(i) + " is " + std::to_string(got[i]) + ", not " +
           std::to_string(wanted[i]);
  }
  return "";
}

}  // namespace blockmap::test

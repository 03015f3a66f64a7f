// The mean of some gradients and an Adam step on 16M floats, as a pserver runs them, timed in turns
// with a copy.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <functional>
#include <vector>

#include "benchmarks/timing.h"
#include "runtime/kernels/device.h"

namespace blockmap::benchmark {

inline constexpr int64_t kElements = int64_t{1} << 24;
inline constexpr int64_t kArrayBytes = kElements * sizeof(float);
inline constexpr int kStateArrays = 3;  // The parameter and two moments.

// `memory` has room for the state and then the gradients. `copy` copies `copied_bytes`. Prints a
// JSON object, and returns whether the parameter ends where it should.
inline bool CompareWithCopy(kernels::Device& device, float* memory, int gradients,
                            const std::function<void()>& copy, int64_t copied_bytes) {
  using kernels::Operand;
  constexpr int kRounds = 31;
  constexpr double kRate = 0.001;
  std::vector<std::span<std::byte>> arrays;
  std::vector<Operand> operands = {{}};
  std::vector<kernels::Source> sources;
  for (int index = 0; index < kStateArrays + gradients; ++index) {
    const std::span array(memory + index * kElements, kElements);
    std::ranges::fill(array, index == 0 ? 0 : 1);
    arrays.push_back(std::as_writable_bytes(array));
    if (index < kStateArrays) {
      operands.push_back({Operand::Place::kByElement, true, array.data()});
    } else {
      sources.push_back({.values = array.data(), .weight = 1.0 / gradients});
    }
  }
  device.Upload(arrays);
  const std::array<kernels::Instruction, 2> instructions = {
      {{kernels::Opcode::kCombine, {0}},
       {kernels::Opcode::kAdam, {1, 0, 2, 3}, 0, {kRate, 0.9, 0.999, 1e-8, 1e-8, 0.001}}}};
  const kernels::Kernel kernel = {instructions.data(), 2, operands.data(), 1 + kStateArrays};
  const kernels::Task task = {&kernel, sources.data(), gradients, nullptr, 0, kElements};

  std::vector<double> updates;
  std::vector<double> copies;
  for (int round = 0; round < kRounds; ++round) {
    updates.push_back(Milliseconds([&] { device.Run({&task, 1}, {}); }));
    copies.push_back(Milliseconds(copy));
  }
  std::vector<float> parameter(kElements);
  device.Read(arrays[0], reinterpret_cast<std::byte*>(parameter.data()));
  const auto is_right = [](float value) { return std::abs(value + kRounds * kRate) < 1e-5; };
  if (!device.failure().empty() || !std::ranges::all_of(parameter, is_right)) {
    std::fprintf(stderr, "the update is wrong. %s\n", device.failure().c_str());
    return false;
  }
  const double update_rate = 1e-6 * kArrayBytes * (2 * kStateArrays + gradients) / Median(updates);
  const double copy_rate = 2e-6 * static_cast<double>(copied_bytes) / Median(copies);
  std::printf(
      "{\"update_ms\": %.3f, \"update_gb_per_s\": %.1f, \"copy_gb_per_s\": %.1f, \"ratio\": "
      "%.3f}\n",
      Median(updates), update_rate, copy_rate, update_rate / copy_rate);
  return true;
}

}  // namespace blockmap::benchmark

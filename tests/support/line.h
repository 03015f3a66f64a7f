// The fixture `line` as plain loops, which whole jobs are held against, and its files.
#pragma once

#include <array>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "plan/program/program.h"

namespace blockmap::test {

inline constexpr int kLineFeatures = 13;

struct Sample {
  std::array<float, kLineFeatures> x{};
  float y = 0;
};

// The 13 weights, then the bias.
using Line = std::vector<double>;

std::vector<Sample> MakeSamples(int count, unsigned seed);
Line InitialLine();

// One step of SGD on the batch's mean squared error. Returns that error, as it was before.
double Descend(Line& line, std::span<const Sample> batch, double rate = 0.1);
// One process's weights after a pass over `samples`.
Line LineAfterEpoch(std::span<const Sample> samples, size_t batch_size);

struct TensorBytes {
  std::string name;
  DataType dtype = proto::VarType::FP32;
  Shape shape;
  std::vector<std::byte> bytes;
};

template <typename T>
std::vector<std::byte> BytesOf(const std::vector<T>& values) {
  const std::span<const std::byte> bytes = std::as_bytes(std::span(values));
  return {bytes.begin(), bytes.end()};
}

// `x`, then `y`.
std::vector<TensorBytes> FeedTensors(std::span<const Sample> samples);
void WriteTensors(const std::filesystem::path& path, const std::vector<TensorBytes>& tensors);
void WriteLine(const std::filesystem::path& path, const Line& line);
// Fails the test if the file is missing.
Line ReadLine(const std::filesystem::path& path);

}  // namespace blockmap::test

#include "tests/support/line.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <random>

#include "runtime/tensors/safetensors.h"

namespace blockmap::test {

std::vector<Sample> MakeSamples(int count, unsigned seed) {
  std::mt19937 random(seed);
  std::uniform_real_distribution<float> draw(-1, 1);
  std::vector<Sample> samples(count);
  for (Sample& sample : samples) {
    for (float& x : sample.x) x = draw(random);
    sample.y = sample.x[0] - 2 * sample.x[7] + draw(random);
  }
  return samples;
}

Line InitialLine() {
  Line line;
  for (int k = 0; k <= kLineFeatures; ++k) line.push_back((k - 5) / 16.0);
  return line;
}

double Descend(Line& line, std::span<const Sample> batch, double rate) {
  const Line before = line;
  const auto count = static_cast<double>(batch.size());
  double loss = 0;
  for (const Sample& sample : batch) {
    double error = before.back() - sample.y;
    for (int k = 0; k < kLineFeatures; ++k) error += before[k] * sample.x[k];
    for (int k = 0; k < kLineFeatures; ++k) line[k] -= rate * 2 * error * sample.x[k] / count;
    line.back() -= rate * 2 * error / count;
    loss += error * error / count;
  }
  return loss;
}

Line LineAfterEpoch(std::span<const Sample> samples, size_t batch_size) {
  Line line = InitialLine();
  for (size_t first = 0; first < samples.size(); first += batch_size) {
    Descend(line, samples.subspan(first, std::min(batch_size, samples.size() - first)));
  }
  return line;
}

std::vector<TensorBytes> FeedTensors(std::span<const Sample> samples) {
  std::vector<float> x;
  std::vector<float> y;
  for (const Sample& sample : samples) {
    x.insert(x.end(), sample.x.begin(), sample.x.end());
    y.push_back(sample.y);
  }
  return {{.name = "x", .shape = {std::ssize(samples), kLineFeatures}, .bytes = BytesOf(x)},
          {.name = "y", .shape = {std::ssize(samples), 1}, .bytes = BytesOf(y)}};
}

void WriteTensors(const std::filesystem::path& path, const std::vector<TensorBytes>& tensors) {
  std::vector<TensorHeading> headings;
  headings.reserve(tensors.size());
  for (const TensorBytes& tensor : tensors) {
    headings.push_back({tensor.name, tensor.dtype, tensor.shape});
  }
  const auto fill = [&](size_t index, int64_t offset_elements, std::span<std::byte> values) {
    EXPECT_EQ(offset_elements, 0);  // They are small enough for one piece.
    std::ranges::copy(std::span(tensors[index].bytes).first(values.size()), values.begin());
    return absl::OkStatus();
  };
  ASSERT_EQ(WriteTensorFile(path, headings, fill), absl::OkStatus());
}

void WriteLine(const std::filesystem::path& path, const Line& line) {
  const std::vector<float> weights(line.begin(), line.end() - 1);
  const std::vector<float> bias(line.end() - 1, line.end());
  WriteTensors(path, {{.name = "out_w", .shape = {kLineFeatures, 1}, .bytes = BytesOf(weights)},
                      {.name = "out_b", .shape = {1}, .bytes = BytesOf(bias)}});
}

Line ReadLine(const std::filesystem::path& path) {
  const absl::StatusOr<TensorFile> file = TensorFile::Open(path);
  EXPECT_EQ(file.status(), absl::OkStatus());
  if (!file.ok()) return {};
  Line line;
  for (const char* name : {"out_w", "out_b"}) {
    const std::span<const std::byte> bytes = file->tensors().at(name).bytes;
    std::vector<float> values(bytes.size() / sizeof(float));
    std::memcpy(values.data(), bytes.data(), bytes.size());
    line.insert(line.end(), values.begin(), values.end());
  }
  return line;
}

}  // namespace blockmap::test

// A file of samples, checked against a program's inputs.
#pragma once

#include <filesystem>
#include <span>
#include <vector>

#include "runtime/executor/tensor.h"
#include "runtime/tensors/safetensors.h"
#include "runtime/trainer/inputs.h"

namespace blockmap {

class Feed {
 public:
  // Without samples.
  Feed() = default;

  // Checks names, types and shapes, and reads none of the values.
  static absl::StatusOr<Feed> Open(const std::filesystem::path& path,
                                   const std::vector<ProgramInput>& inputs);

  int64_t samples() const { return samples_; }
  const TensorFile& file() const { return file_; }

  // Reads the ids and labels of the first `count` samples.
  absl::Status CheckRanges(int64_t count) const;

  // Gives each input the samples at `rows`.
  void Load(std::span<const int64_t> rows, Scope& scope);
  // Likewise, but only those that the scope has a tensor for.
  void LoadKnown(std::span<const int64_t> rows, Scope& scope);

 private:
  struct Column {
    ProgramInput input;  // With the shape of the last batch.
    std::span<const std::byte> bytes;
    bool per_sample = true;  // Otherwise one number for all batches.
  };

  static absl::StatusOr<Column> Fit(const ProgramInput& input, const StoredTensor& tensor);
  absl::Status AddColumns(const std::vector<ProgramInput>& inputs);
  absl::Status CheckRanges(const Column& column, int64_t count) const;
  void LoadColumn(Column& column, std::span<const int64_t> rows, Tensor& tensor) const;
  std::string Context() const;

  TensorFile file_;
  std::vector<Column> columns_;
  int64_t samples_ = 0;
};

}  // namespace blockmap

// A table as the tensors of an export. A hashed one's keys are in the order of their codes, which
// no layout changes.
#pragma once

#include <optional>

#include "runtime/checkpoint/row_reader.h"

namespace blockmap::checkpoint {

class TableExport {
 public:
  struct Options {
    bool with_state = false;
    const Source* since = nullptr;   // It must have the same table. Only what differs is exported.
    std::optional<DataType> stored;  // For the table's own rows, if they are to have fewer bits.
  };
  struct Tensor {
    TensorHeading heading;
    uint64_t hash = 0;  // The StableHash of its bytes.
  };

  // The sources must outlive it.
  TableExport(const Source& source, const std::string& name, const Options& options);

  // Comes first, and reads all that will be written.
  absl::StatusOr<std::vector<Tensor>> Measure();
  // `tensor` is an index into those.
  absl::Status Fill(size_t tensor, int64_t offset_bytes, std::span<std::byte> out);

 private:
  std::vector<TensorHeading> HeadingsOfARow() const;
  absl::StatusOr<RowSet> ReadRange(int64_t first, int64_t end);
  // Makes `selected_` the part of each tensor that one stride of the table gives.
  absl::Status Select(int64_t stride);

  const Source& source_;
  const std::string name_;
  const Options options_;
  RowReader reader_;
  std::optional<RowReader> earlier_reader_;
  // By tensor and by stride: how many bytes the strides before it give.
  std::vector<std::vector<int64_t>> bytes_before_;
  int64_t selected_stride_ = -1;
  std::vector<std::vector<std::byte>> selected_;
};

}  // namespace blockmap::checkpoint

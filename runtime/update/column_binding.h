// Points the kernels of a hashed block at the block's columns.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/executor/tensor.h"
#include "runtime/memory/growing_array.h"
#include "runtime/store/hashed_block.h"
#include "runtime/update/block_builder.h"

namespace blockmap::update {

// A hashed block's update is compiled like any other, for tensors that are only placeholders. The
// real rows are in the block's columns, which move to other addresses as they grow.
class ColumnBinding {
 public:
  // `passes` were compiled for the tensors of `scope`. They and `block` must outlive the result.
  static absl::StatusOr<std::unique_ptr<ColumnBinding>> Create(const HashedBlock& block,
                                                               Scope& scope,
                                                               std::span<BlockPass> passes);

  explicit ColumnBinding(const HashedBlock& block) : block_(block) {}

  // Call it after each Touch, before the passes run. It gives their operands the current addresses,
  // and makes room for the temporaries that one stage leaves for another.
  absl::Status Refresh(int64_t touched_rows);

 private:
  struct BoundOperand {
    kernels::Operand* operand;
    size_t index;  // Into `spills_` for a temporary, and otherwise into the block's columns.
  };

  const HashedBlock& block_;
  std::vector<BoundOperand> operands_;
  std::vector<GrowingArray> spills_;
};

}  // namespace blockmap::update

// One stage of one block's update, as a short list of instructions that a device runs in one pass.
#pragma once

#include <cstdint>

#include "runtime/kernels/exact_sum.h"
#include "runtime/kernels/maths.h"

namespace blockmap::kernels {

enum class Opcode : uint8_t {
  kCombine,       // Operand 0 becomes the weighted sum of the trainers' gradients, in rank order.
  kPresent,       // Operand 0 becomes 1 in the rows that some trainer sent, and 0 in the others.
  kSum,           // Adds operand 0 to a total.
  kSumOfSquares,  // Adds the squares of operand 0 to a total.
  kRowMean,       // Each element of operand 0 becomes the mean of its row. For hashed tables.
#define BLOCKMAP_OPCODE(Name) k##Name,
  BLOCKMAP_FOR_EACH_STEP(BLOCKMAP_OPCODE)
#undef BLOCKMAP_OPCODE
};

BLOCKMAP_INLINE bool IsSum(Opcode opcode) {
  return opcode == Opcode::kSum || opcode == Opcode::kSumOfSquares;
}

inline constexpr int kMaxStepOperands = 6;
inline constexpr int kMaxConstants = 6;
inline constexpr int kMaxKernelOperands = 64;  // A uint64_t has a bit for each.
inline constexpr int kMaxKernelSums = 8;

// NOLINTBEGIN(modernize-avoid-c-arrays): CUDA code indexes them.
struct Instruction {
  Opcode opcode = Opcode::kCopy;
  uint8_t operands[kMaxStepOperands] = {};  // Indexes into the kernel's. Two may be the same.
  int32_t total = 0;                        // For a sum: an index into the pserver's totals.
  double constants[kMaxConstants] = {};
};
// NOLINTEND(modernize-avoid-c-arrays)

// What a pass goes over. Its positions count the elements of those rows, in order.
enum class Domain : uint8_t {
  kDense,        // Every row; gradients are dense.
  kAllRows,      // Every row; gradients are rows, and zero elsewhere.
  kTouchedRows,  // Only the rows that some trainer sent.
};

struct Operand {
  enum class Place : uint8_t {
    kTemporary,   // Lives for this pass alone, in cache or in a register.
    kByElement,   // A parameter or its state: `memory` holds the whole block.
    kByPosition,  // A temporary that a later stage reads.
  };

  Place place = Place::kTemporary;
  bool written = false;
  void* memory = nullptr;
  bool is_host_written = false;  // Ops on the host write it in each step.
  bool is_one_per_row = false;   // For hashed tables: `memory` has one number for each row.
};

// Whether a pass changes values that outlive the step, and so must leave them finite.
BLOCKMAP_INLINE bool IsChecked(const Operand& operand) {
  return operand.written && operand.place == Operand::Place::kByElement;
}

// Whether an instruction has made a NaN or an infinity. An infinity that it leaves as it was is the
// model's own, such as a forbidden transition. The operand has a fault if it is still not finite
// when the pass ends, since a later instruction may clip the value or take it back.
template <typename T>
BLOCKMAP_INLINE bool BecameNonFinite(T before, T after) {
  // This has no branch, so that loops can be vectorised.
  return static_cast<int>(after != before) > static_cast<int>(std::isfinite(after));
}

// Stands for the combined gradient where a fault names an operand.
inline constexpr int kFaultyGradient = -1;

struct Kernel {
  const Instruction* instructions = nullptr;
  int instruction_count = 0;
  const Operand* operands = nullptr;
  int operand_count = 0;
  bool is_double = false;
  Domain domain = Domain::kDense;
  // It is 1 for a dense pass without sums, whose result does not depend on where rows begin.
  int64_t row_elements = 1;
};

// One trainer's gradient of one block.
struct Source {
  const void* values = nullptr;
  const int64_t* rows = nullptr;  // Ascending and counted from the block's first; null if dense.
  int64_t row_count = 0;
  double weight = 1;
};

// Returns how many of the source's rows come before `row`, by a binary search without branches.
BLOCKMAP_INLINE int64_t CountBelow(const Source& source, int64_t row) {
  int64_t index = 0;
  for (int64_t count = source.row_count; count > 1; count -= count / 2) {
    index += source.rows[index + count / 2] < row ? count / 2 : 0;
  }
  return index + (source.row_count > 0 && source.rows[index] < row ? 1 : 0);
}

// A kernel and a range of its positions. Both ends must be positions that CutBefore allows.
struct Task {
  const Kernel* kernel = nullptr;
  const Source* sources = nullptr;
  int source_count = 0;
  const int64_t* touched_rows = nullptr;  // The union of the sources' rows, for kTouchedRows.
  int64_t begin = 0;
  int64_t end = 0;
  // If set, the array of the block's values, which the host must see once the task has run.
  void* published = nullptr;
  // A hashed table's `touched_rows` are codes. This has each one's row in the operands' memory.
  const int64_t* stored_rows = nullptr;
};

// The last position, up to `position`, at which a pass may be cut without changing a sum.
BLOCKMAP_INLINE int64_t CutBefore(int64_t position, int64_t row_elements) {
  return position - position % row_elements % kPieceElements;
}

}  // namespace blockmap::kernels

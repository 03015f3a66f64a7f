// What a GPU's kernels are given. Every pointer here is into the GPU's memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime/kernels/kernel.h"

namespace blockmap::kernels {

// A group of threads updates a tile. Each thread has several loads in flight, to keep memory busy.
inline constexpr int kGpuGroupThreads = 256;
inline constexpr int kGpuThreadElements = 4;
inline constexpr int kGpuTileElements = kGpuGroupThreads * kGpuThreadElements;
// Temporaries with a lower index live in a thread. The driver reserves that room for every thread.
inline constexpr int kGpuThreadOperands = 16;

struct GpuOperand {
  Operand::Place place = Operand::Place::kTemporary;
  void* memory = nullptr;
  int64_t origin = 0;  // The position of memory[0], for kByPosition.
  bool is_checked = false;
};

// A range of one task. Its gradients and rows start at `begin`.
struct GpuPart {
  const Instruction* instructions = nullptr;
  int instruction_count = 0;
  const GpuOperand* operands = nullptr;
  int operand_count = 0;
  const Source* sources = nullptr;
  int source_count = 0;
  bool is_double = false;
  Domain domain = Domain::kDense;
  int64_t row_elements = 1;
  const int64_t* touched_rows = nullptr;
  int64_t begin = 0;
  int64_t end = 0;
  int64_t first_tile = 0;  // Within the launch.

  void* terms = nullptr;  // For each sum in turn, its operand at each position.
  ExactSum* sums = nullptr;
  uint8_t* faults = nullptr;  // A flag for the gradient, and then one for each operand.
  // If `published` is set, it gets the new `values` at each position.
  const void* values = nullptr;
  void* published = nullptr;
};

struct GpuUpdate {
  const GpuPart* parts = nullptr;
  int part_count = 0;
  int64_t tiles = 0;
};

// Runs the instructions of the parts of one type. A kernel for both would spend on floats the
// registers that doubles need.
template <typename T>
struct GpuUpdateOf {
  GpuUpdate update;

  int64_t threads() const { return update.tiles * kGpuGroupThreads; }
};

// Adds up the terms that an update has left. A thread takes the pieces that start in its window.
struct GpuSums {
  static constexpr int kThreadsInATile = kGpuTileElements / kPieceElements;

  GpuUpdate update;

  int64_t threads() const { return update.tiles * kThreadsInATile; }
};

struct GpuGather {
  const uint32_t* table = nullptr;
  const int64_t* rows = nullptr;
  int64_t row_count = 0;
  int64_t row_words = 0;
  uint32_t* out = nullptr;

  int64_t threads() const { return row_count * row_words; }
};

}  // namespace blockmap::kernels

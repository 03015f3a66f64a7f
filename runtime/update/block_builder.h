// Collects the instructions of one block's update, and cuts them into a kernel for each stage.
#pragma once

#include <array>
#include <functional>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "runtime/kernels/kernel.h"

namespace blockmap::update {

using Constants = std::array<double, kernels::kMaxConstants>;

// What a stage does to one block. `kernel` points into the first two lists.
struct BlockPass {
  int stage = 0;
  std::vector<kernels::Instruction> instructions;
  std::vector<kernels::Operand> operands;
  std::vector<std::string> names;  // For each stored operand, the name of its whole variable.
  kernels::Kernel kernel;
};

class BlockBuilder {
 public:
  // An array of the block's shape.
  using Value = int;

  // The rows that an instruction must see if the gradient comes as rows.
  enum class Reach {
    kSentRows,
    kAllRows,
    kUndo,  // It only keeps other rows as they were, and is left out if no pass goes over them.
  };

  // `gradient_by_rows`: the program treats the gradient as selected rows.
  BlockBuilder(bool is_double, int64_t row_elements, bool pushes_rows, bool gradient_by_rows);

  static Value gradient() { return kGradient; }
  // 1 in the rows that some trainer sent.
  static Value present() { return kPresent; }
  // An array that outlives the pass. Its address is read by Finish.
  Value Stored(std::string name, std::function<void*()> address, bool is_host_written);
  // `by_rows`: like selected rows, it has a meaning only in the rows that were sent.
  Value Temporary(bool by_rows);
  bool by_rows(Value value) const { return values_[value].by_rows; }
  bool is_stored(Value value) const { return values_[value].address != nullptr; }

  // Returns the instruction's number, which constants() takes.
  int Emit(int stage, kernels::Opcode opcode, std::initializer_list<Value> operands, Reach reach,
           int total = 0);

  // Counts the temporaries that a later stage reads. Each needs as much memory as the block.
  int CountSpills();
  absl::Status Finish(const std::function<void*()>& next_spill, std::vector<BlockPass>& passes);
  // After Finish: where an instruction's constants go.
  double* constants(int instruction) const { return instructions_[instruction].constants; }

 private:
  static constexpr Value kGradient = 0;
  static constexpr Value kPresent = 1;

  struct ValueInfo {
    bool by_rows = false;
    std::string name;
    std::function<void*()> address;
    bool is_host_written = false;
    std::optional<int> first_stage;
    bool spilled = false;
    void* spill = nullptr;
  };
  struct PendingInstruction {
    int stage;
    kernels::Opcode opcode;
    std::vector<Value> operands;
    Reach reach;
    int total;
    double* constants = nullptr;
  };

  kernels::Domain domain() const;
  bool IsKept(const PendingInstruction& pending) const;
  absl::Status FinishPass(std::span<PendingInstruction> instructions, BlockPass& pass) const;

  bool is_double_;
  int64_t row_elements_;
  bool pushes_rows_;
  bool reaches_all_rows_ = false;
  std::vector<ValueInfo> values_;
  std::vector<PendingInstruction> instructions_;
};

}  // namespace blockmap::update

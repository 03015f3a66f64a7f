#include "runtime/update/block_builder.h"

#include <algorithm>

#include "base/status.h"

namespace blockmap::update {
namespace {

using kernels::Domain;
using kernels::Opcode;
using Place = kernels::Operand::Place;

// Returns a bit for each operand that the instruction writes.
unsigned WrittenOperands(Opcode opcode) {
  switch (opcode) {
    // NOLINTBEGIN(bugprone-branch-clone)
#define BLOCKMAP_WRITES(Name) \
  case Opcode::k##Name:       \
    return kernels::maths::Name::kWrites;
    BLOCKMAP_FOR_EACH_STEP(BLOCKMAP_WRITES)
#undef BLOCKMAP_WRITES
    // NOLINTEND(bugprone-branch-clone)
    default:
      return 0;
  }
}

}  // namespace

BlockBuilder::BlockBuilder(bool is_double, int64_t row_elements, bool pushes_rows,
                           bool gradient_by_rows)
    : is_double_(is_double), row_elements_(row_elements), pushes_rows_(pushes_rows) {
  Temporary(pushes_rows && gradient_by_rows);
  Temporary(true);
}

BlockBuilder::Value BlockBuilder::Stored(std::string name, std::function<void*()> address,
                                         bool is_host_written) {
  values_.push_back(
      {.name = std::move(name), .address = std::move(address), .is_host_written = is_host_written});
  return static_cast<Value>(values_.size()) - 1;
}

BlockBuilder::Value BlockBuilder::Temporary(bool by_rows) {
  values_.push_back({.by_rows = by_rows});
  return static_cast<Value>(values_.size()) - 1;
}

int BlockBuilder::Emit(int stage, Opcode opcode, std::initializer_list<Value> operands, Reach reach,
                       int total) {
  reaches_all_rows_ |= reach == Reach::kAllRows;
  instructions_.push_back({stage, opcode, operands, reach, total});
  return static_cast<int>(instructions_.size()) - 1;
}

Domain BlockBuilder::domain() const {
  if (!pushes_rows_) return Domain::kDense;
  return reaches_all_rows_ ? Domain::kAllRows : Domain::kTouchedRows;
}

bool BlockBuilder::IsKept(const PendingInstruction& pending) const {
  return pending.reach != Reach::kUndo || domain() == Domain::kAllRows;
}

int BlockBuilder::CountSpills() {
  for (const PendingInstruction& pending : instructions_) {
    if (!IsKept(pending)) continue;
    for (const Value value : pending.operands) {
      // The gradient is never spilled. Combining it again reads no more, and takes no memory.
      if (value == kGradient || value == kPresent || is_stored(value)) continue;
      ValueInfo& info = values_[value];
      info.first_stage = info.first_stage.value_or(pending.stage);
      info.spilled |= info.first_stage != pending.stage;
    }
  }
  return static_cast<int>(std::ranges::count(values_, true, &ValueInfo::spilled));
}

absl::Status BlockBuilder::Finish(const std::function<void*()>& next_spill,
                                  std::vector<BlockPass>& passes) {
  for (ValueInfo& info : values_) {
    if (info.spilled) info.spill = next_spill();
  }
  for (auto first = instructions_.begin(); first != instructions_.end();) {
    const auto end = std::find_if(
        first, instructions_.end(),
        [&](const PendingInstruction& pending) { return pending.stage != first->stage; });
    RETURN_IF_ERROR(FinishPass({first, end}, passes.emplace_back()));
    first = end;
  }
  return absl::OkStatus();
}

absl::Status BlockBuilder::FinishPass(std::span<PendingInstruction> instructions,
                                      BlockPass& pass) const {
  pass.stage = instructions.front().stage;
  pass.instructions.reserve(instructions.size() +
                            2);  // It must not move, since `constants` point in.
  std::vector<Value> used;
  const auto operand_of = [&](Value value) {
    const auto index = static_cast<uint8_t>(std::ranges::find(used, value) - used.begin());
    if (index < used.size()) return index;
    used.push_back(value);
    const ValueInfo& info = values_[value];
    pass.names.push_back(info.name);
    if (is_stored(value)) {
      pass.operands.push_back({.place = Place::kByElement,
                               .memory = info.address(),
                               .is_host_written = info.is_host_written});
    } else {
      pass.operands.push_back(
          {.place = info.spilled ? Place::kByPosition : Place::kTemporary, .memory = info.spill});
    }
    if (value == kGradient) pass.instructions.push_back({Opcode::kCombine, {index}});
    if (value == kPresent) pass.instructions.push_back({Opcode::kPresent, {index}});
    return index;
  };
  int sums = 0;
  for (PendingInstruction& pending : instructions) {
    if (!IsKept(pending)) continue;
    kernels::Instruction instruction{.opcode = pending.opcode, .total = pending.total};
    for (size_t i = 0; i < pending.operands.size(); ++i) {
      instruction.operands[i] = operand_of(pending.operands[i]);
      pass.operands[instruction.operands[i]].written |=
          (WrittenOperands(pending.opcode) >> i & 1) != 0;
    }
    sums += pending.opcode == Opcode::kSum || pending.opcode == Opcode::kSumOfSquares ? 1 : 0;
    if (std::ssize(used) > kernels::kMaxKernelOperands || sums > kernels::kMaxKernelSums) {
      return BadInput("its update has more than ", kernels::kMaxKernelOperands, " tensors or ",
                      kernels::kMaxKernelSums, " reductions in one stage");
    }
    pending.constants = pass.instructions.emplace_back(instruction).constants;
  }
  pass.kernel = {.instructions = pass.instructions.data(),
                 .instruction_count = static_cast<int>(pass.instructions.size()),
                 .operands = pass.operands.data(),
                 .operand_count = static_cast<int>(pass.operands.size()),
                 .is_double = is_double_,
                 .domain = domain(),
                 .row_elements = pushes_rows_ || sums > 0 ? row_elements_ : 1};
  return absl::OkStatus();
}

}  // namespace blockmap::update

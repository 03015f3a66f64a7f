#include "runtime/update/block_builder.h"

#include <algorithm>

#include "base/status.h"

namespace blockmap::update {
namespace {

using kernels::Domain;
using kernels::Opcode;
using Place = kernels::Operand::Place;

// A bit for each operand.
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

BlockBuilder::BlockBuilder(bool is_double, int64_t row_elements, bool rows_travel,
                           bool gradient_by_rows)
    : is_double_(is_double), row_elements_(row_elements), rows_travel_(rows_travel) {
  Temporary(rows_travel && gradient_by_rows);
  Temporary(true);
}

BlockBuilder::Value BlockBuilder::Stored(std::string name, std::function<void*()> address,
                                         bool is_hosts) {
  values_.push_back({.name = std::move(name), .address = std::move(address), .is_hosts = is_hosts});
  return static_cast<Value>(values_.size()) - 1;
}

BlockBuilder::Value BlockBuilder::Temporary(bool by_rows) {
  values_.push_back({.by_rows = by_rows});
  return static_cast<Value>(values_.size()) - 1;
}

int BlockBuilder::Emit(int stage, Opcode opcode, std::initializer_list<Value> operands, Reach reach,
                       int total) {
  reaches_all_rows_ |= reach == Reach::kAllRows;
  drafts_.push_back({stage, opcode, operands, reach, total});
  return static_cast<int>(drafts_.size()) - 1;
}

Domain BlockBuilder::domain() const {
  if (!rows_travel_) return Domain::kDense;
  return reaches_all_rows_ ? Domain::kAllRows : Domain::kTouchedRows;
}

bool BlockBuilder::IsKept(const Draft& draft) const {
  return draft.reach != Reach::kUndo || domain() == Domain::kAllRows;
}

int BlockBuilder::CountSpills() {
  for (const Draft& draft : drafts_) {
    if (!IsKept(draft)) continue;
    for (const Value value : draft.operands) {
      // Combining the gradient again reads no more than a spill would, and takes no memory.
      if (value == kGradient || value == kPresent || is_stored(value)) continue;
      Facts& facts = values_[value];
      facts.first_stage = facts.first_stage.value_or(draft.stage);
      facts.spilled |= facts.first_stage != draft.stage;
    }
  }
  return static_cast<int>(std::ranges::count(values_, true, &Facts::spilled));
}

absl::Status BlockBuilder::Finish(const std::function<void*()>& next_spill,
                                  std::vector<BlockPass>& passes) {
  for (Facts& facts : values_) {
    if (facts.spilled) facts.spill = next_spill();
  }
  for (auto first = drafts_.begin(); first != drafts_.end();) {
    const auto end = std::find_if(first, drafts_.end(),
                                  [&](const Draft& draft) { return draft.stage != first->stage; });
    RETURN_IF_ERROR(FinishPass({first, end}, passes.emplace_back()));
    first = end;
  }
  return absl::OkStatus();
}

absl::Status BlockBuilder::FinishPass(std::span<Draft> drafts, BlockPass& pass) const {
  pass.stage = drafts.front().stage;
  pass.instructions.reserve(drafts.size() + 2);  // The drafts get pointers into it.
  std::vector<Value> used;
  const auto operand_of = [&](Value value) {
    const auto index = static_cast<uint8_t>(std::ranges::find(used, value) - used.begin());
    if (index < used.size()) return index;
    used.push_back(value);
    const Facts& facts = values_[value];
    pass.names.push_back(facts.name);
    if (is_stored(value)) {
      pass.operands.push_back(
          {.place = Place::kByElement, .memory = facts.address(), .is_hosts = facts.is_hosts});
    } else {
      pass.operands.push_back(
          {.place = facts.spilled ? Place::kByPosition : Place::kTemporary, .memory = facts.spill});
    }
    if (value == kGradient) pass.instructions.push_back({Opcode::kCombine, {index}});
    if (value == kPresent) pass.instructions.push_back({Opcode::kPresent, {index}});
    return index;
  };
  int sums = 0;
  for (Draft& draft : drafts) {
    if (!IsKept(draft)) continue;
    kernels::Instruction instruction{.opcode = draft.opcode, .total = draft.total};
    for (size_t i = 0; i < draft.operands.size(); ++i) {
      instruction.operands[i] = operand_of(draft.operands[i]);
      pass.operands[instruction.operands[i]].written |=
          (WrittenOperands(draft.opcode) >> i & 1) != 0;
    }
    sums += draft.opcode == Opcode::kSum || draft.opcode == Opcode::kSumOfSquares ? 1 : 0;
    if (std::ssize(used) > kernels::kMaxKernelOperands || sums > kernels::kMaxKernelSums) {
      return BadInput("its update has more than ", kernels::kMaxKernelOperands, " tensors or ",
                      kernels::kMaxKernelSums, " reductions in one stage");
    }
    draft.constants = pass.instructions.emplace_back(instruction).constants;
  }
  pass.kernel = {.instructions = pass.instructions.data(),
                 .instruction_count = static_cast<int>(pass.instructions.size()),
                 .operands = pass.operands.data(),
                 .operand_count = static_cast<int>(pass.operands.size()),
                 .is_double = is_double_,
                 .domain = domain(),
                 .row_elements = rows_travel_ || sums > 0 ? row_elements_ : 1};
  return absl::OkStatus();
}

}  // namespace blockmap::update

#include "runtime/update/column_binding.h"

#include <algorithm>

#include "base/status.h"
#include "base/text.h"
#include "plan/plan.h"

namespace blockmap::update {

absl::StatusOr<std::unique_ptr<ColumnBinding>> ColumnBinding::Create(const HashedBlock& block,
                                                                     Scope& scope,
                                                                     std::span<BlockPass> passes) {
  using Place = kernels::Operand::Place;
  const OwnedBlock& owned = block.owned();
  std::vector<const void*> placeholders;
  for (const KeyColumn& column : block.columns()) {
    const std::string name =
        absl::StrCat(column.name(), BlockSuffix(*owned.variable, *owned.block));
    placeholders.push_back(scope[name].data<void>());
  }
  auto binding = std::make_unique<ColumnBinding>(block);
  std::vector<const void*> spills;
  for (BlockPass& pass : passes) {
    for (kernels::Operand& operand : pass.operands) {
      if (operand.place == Place::kByPosition) {
        const size_t spill = std::ranges::find(spills, operand.memory) - spills.begin();
        if (spill == spills.size()) spills.push_back(operand.memory);
        binding->operands_.push_back({&operand, spill});
      } else if (operand.place == Place::kByElement) {
        const size_t column =
            std::ranges::find(placeholders, operand.memory) - placeholders.begin();
        if (column == placeholders.size()) {
          return BadInput("the update of ", Quote(owned.variable->name),
                          " reads a tensor that has no row for each key");
        }
        operand.is_one_per_row = block.columns()[column].width() != owned.row_elements;
        binding->operands_.push_back({&operand, column});
      }
    }
  }
  binding->spills_.resize(spills.size());
  return binding;
}

absl::Status ColumnBinding::Refresh(int64_t touched_rows) {
  for (GrowingArray& spill : spills_) {
    RETURN_IF_ERROR(spill.Reserve(touched_rows * block_.owned().row_bytes()));
  }
  for (const BoundOperand& each : operands_) {
    each.operand->memory = each.operand->place == kernels::Operand::Place::kByPosition
                               ? spills_[each.index].data()
                               : block_.columns()[each.index].Row(0);
  }
  return absl::OkStatus();
}

}  // namespace blockmap::update

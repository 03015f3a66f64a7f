#include "runtime/update/hashed_setup.h"

#include <algorithm>
#include <cstring>

#include "base/status.h"
#include "base/text.h"
#include "plan/keys.h"
#include "plan/plan.h"

namespace blockmap::update {

absl::StatusOr<std::unique_ptr<HashedBlock>> MakeHashedBlock(const HashedSetup& setup,
                                                             const OwnedBlock& owned) {
  const Variable& table = *owned.variable;
  std::vector<std::string> names = {table.name};
  for (const Persistable& each : setup.map.persistables) {
    if (each.parameter == table.name) names.push_back(each.name);
  }
  std::vector<KeyColumn> columns;
  for (const std::string& name : names) {
    const std::string piece = absl::StrCat(name, BlockSuffix(table, *owned.block));
    const std::vector<Op>& fills = setup.startup.top().ops;
    const auto fill =
        std::ranges::find_if(fills, [&](const Op& op) { return op.Output("Out") == piece; });
    if (fill == fills.end()) return BadInput("no op initialises ", Quote(piece));
    const bool is_row_wise = std::ranges::any_of(setup.main.top().ops, [&](const Op& op) {
      return op.Input("Moment") == piece && op.GetBool(kRowWiseAttribute);
    });
    ASSIGN_OR_RETURN(KeyColumn column, KeyColumn::Create(name, is_row_wise ? 1 : owned.row_elements,
                                                         owned.element_bytes == sizeof(double),
                                                         *fill, setup.options.seed));
    columns.push_back(std::move(column));
  }
  return std::make_unique<HashedBlock>(owned, std::move(columns), setup.pool, setup.options);
}

absl::Status AssignInitialKeys(const TensorFile& file, HashedBlock& block) {
  const auto keys = file.tensors().find(block.owned().variable->name + kKeysSuffix);
  if (keys == file.tensors().end()) return absl::OkStatus();
  const int64_t count = std::ssize(keys->second.bytes) / 8;
  const std::vector<KeyColumn>& columns = block.columns();
  std::vector<const std::byte*> next_rows;
  for (const KeyColumn& column : columns) {
    const auto given = file.tensors().find(column.name());
    const bool is_given = given != file.tensors().end();
    if (is_given && std::ssize(given->second.bytes) != count * column.row_bytes()) {
      return BadInput("the initial values of ", Quote(column.name()), " are not ",
                      Counted(count, "row"), " of ", column.width());
    }
    next_rows.push_back(is_given ? given->second.bytes.data() : nullptr);
  }
  for (int64_t i = 0; i < count; ++i) {
    int64_t key = 0;
    std::memcpy(&key, keys->second.bytes.data() + i * sizeof(key), sizeof(key));
    if (block.owned().HasRow(Hashing::ShardOf(key))) {
      RETURN_IF_ERROR(block.Assign(CodeOfKey(key), next_rows));
      RETURN_IF_ERROR(block.EnforceCap());
    }
    for (size_t column = 0; column < columns.size(); ++column) {
      if (next_rows[column] != nullptr) next_rows[column] += columns[column].row_bytes();
    }
  }
  return absl::OkStatus();
}

}  // namespace blockmap::update

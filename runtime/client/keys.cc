// What a trainer does with a hashed table between steps: read it, write it, and drop keys.
#include "plan/keys.h"

#include <algorithm>

#include "base/status.h"
#include "base/text.h"
#include "runtime/client/client_machine.h"
#include "runtime/memory/arenas.h"

namespace blockmap::client {

using protocol::Kind;

absl::StatusOr<const Variable*> ClientMachine::HashedTableAt(int variable) const {
  ASSIGN_OR_RETURN(const Variable* table, VariableAt(variable));
  if (!table->hashing) return BadInput(Quote(table->name), " is not a hashed table");
  return table;
}

absl::StatusOr<ClientMachine::Column> ClientMachine::FindColumn(
    const std::string& persistable) const {
  const auto found = persistables_.find(persistable);
  if (found == persistables_.end()) return BadInput("the map has no ", Quote(persistable));
  const Persistable& wanted = map_.persistables[found->second];
  const std::string& owner =
      wanted.kind == PersistableClass::kState ? wanted.parameter : wanted.name;
  const auto table = std::ranges::find(map_.variables, owner, &Variable::name);
  if (table == map_.variables.end() || !table->hashing) {
    return BadInput(Quote(owner), " is not a hashed table");
  }
  return Column{static_cast<int>(table - map_.variables.begin()), found->second};
}

absl::Status ClientMachine::AskKeys(KeyListing& listing) {
  RETURN_IF_ERROR(CheckBetweenSteps("ReadKeys"));
  const int variable = listing.column.variable;
  const Variable& table = map_.variables[variable];
  const int index = BlockIndexAt(table, listing.next_shard * table.row_elements());
  const Block& block = table.blocks[index];
  Pserver& owner = pservers_[block.pserver];
  To(*owner.peer)
      .Add({.kind = Kind::kAskKeys,
            .index = variables_[variable].arena_indexes[index],
            .step = listing.column.persistable,
            .offset = listing.next_shard});
  listing_ = &listing;
  listing.pserver = block.pserver;
  ++owner.owed_answers;
  Await();
  return absl::OkStatus();
}

absl::Status ClientMachine::OnKeys(const Header& header, protocol::Bytes payload) {
  KeyListing& listing = *std::exchange(listing_, nullptr);
  if (header.offset <= listing.next_shard) return Unexpected(header);
  listing.next_shard = header.offset;
  listing.values.insert(listing.values.end(), payload.begin(), payload.end());
  waiting_since_ = now();
  return absl::OkStatus();
}

void ClientMachine::WriteRows(Column column, std::span<const KeyedRow> rows) {
  const Variable& table = map_.variables[column.variable];
  const auto block_of = [&](const KeyedRow& row) {
    return BlockIndexAt(table, ShardOfCode(row.first) * table.row_elements());
  };
  while (!rows.empty()) {
    const int block = block_of(rows.front());
    const std::span<const KeyedRow> part(rows.begin(),
                                         std::ranges::upper_bound(rows, block, {}, block_of));
    rows = rows.subspan(part.size());
    Pserver& owner = pservers_[table.blocks[block].pserver];
    const Header header = {.kind = Kind::kAssignKeys,
                           .index = variables_[column.variable].arena_indexes[block],
                           .step = column.persistable,
                           .size = std::ssize(part)};
    std::byte* out =
        To(*owner.peer).Reserve(header, header.size * (8 + std::ssize(part.front().second))).data();
    for (const KeyedRow& row : part) {
      out = std::ranges::copy(std::as_bytes(std::span(&row.first, 1)), out).out;
    }
    for (const KeyedRow& row : part) out = std::ranges::copy(row.second, out).out;
    ++owner.owed_answers;
    ++owner.owed_receipts;
    Await();
  }
}

void ClientMachine::RetainSomeKeys(int variable, int64_t& next_shard,
                                   std::span<const int64_t>& codes) {
  const Variable& table = map_.variables[variable];
  const int index = BlockIndexAt(table, next_shard * table.row_elements());
  const Block& block = table.blocks[index];
  int64_t end = (block.offset_elements + block.size_elements) / table.row_elements();
  constexpr size_t kCodesInARecord = protocol::kChunkBytes / sizeof(int64_t);
  if (codes.size() > kCodesInARecord) end = std::min(end, ShardOfCode(codes[kCodesInARecord]) + 1);
  const std::span<const int64_t> part(codes.begin(),
                                      std::ranges::lower_bound(codes, end, {}, ShardOfCode));
  Pserver& owner = pservers_[block.pserver];
  To(*owner.peer)
      .Add({.kind = Kind::kRetainKeys,
            .index = variables_[variable].arena_indexes[index],
            .offset = next_shard,
            .size = end - next_shard},
           std::as_bytes(part));
  next_shard = end;
  codes = codes.subspan(part.size());
  ++owner.owed_answers;
  ++owner.owed_receipts;
  Await();
}

}  // namespace blockmap::client

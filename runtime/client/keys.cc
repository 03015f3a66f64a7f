// What a trainer does with a hashed table between steps: list its keys, and write rows.
#include "transpiler/plan/keys.h"

#include "runtime/client/client_machine.h"
#include "runtime/memory/arenas.h"
#include "transpiler/base/status.h"
#include "transpiler/base/text.h"

namespace blockmap::client {

using protocol::Kind;

absl::StatusOr<const Variable*> ClientMachine::HashedTableAt(int variable) const {
  ASSIGN_OR_RETURN(const Variable* table, VariableAt(variable));
  if (!table->hashing) return BadInput(Quote(table->name), " is not a hashed table");
  return table;
}

absl::Status ClientMachine::AskKeys(int variable, KeyListing& listing) {
  RETURN_IF_ERROR(CheckBetweenSteps("ReadKeys"));
  const Variable& table = map_.variables[variable];
  const int index = BlockIndexAt(table, listing.next_shard * table.row_elements());
  const Block& block = table.blocks[index];
  Pserver& owner = pservers_[block.pserver];
  To(*owner.peer)
      .Add({.kind = Kind::kAskKeys,
            .index = variables_[variable].arena_indexes[index],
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
  for (const int64_t code : protocol::ItemsOf<int64_t>(payload)) {
    listing.keys.push_back(KeyOfCode(code));
  }
  waiting_since_ = now();
  return absl::OkStatus();
}

void ClientMachine::WriteRows(int variable, const RowBatch& batch) {
  for (const RowBatch::Part& part : batch.parts()) {
    const protocol::Bytes codes = std::as_bytes(batch.RowsOf(part));
    const protocol::Bytes rows = batch.ValuesOf(part);
    Pserver& owner = pservers_[map_.variables[variable].blocks[part.block].pserver];
    const Header header = {.kind = Kind::kAssignKeys,
                           .index = variables_[variable].arena_indexes[part.block],
                           .size = part.count};
    std::byte* const room =
        To(*owner.peer).Reserve(header, std::ssize(codes) + std::ssize(rows)).data();
    std::ranges::copy(rows, std::ranges::copy(codes, room).out);
    ++owner.owed_answers;
    ++owner.owed_receipts;
    Await();
  }
}

}  // namespace blockmap::client

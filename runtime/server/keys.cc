// What trainers do with a hashed table between steps: read it, write it, and drop keys.
#include <algorithm>

#include "base/status.h"
#include "base/text.h"
#include "runtime/server/pserver_machine.h"

namespace blockmap::server {

using protocol::Bytes;
using protocol::Kind;

namespace {

// The table's rows are a column, and so is each tensor of its optimizer's state.
std::optional<size_t> FindColumn(const update::HashedBlock& table, const BlockMap& map,
                                 int64_t persistable) {
  if (persistable < 0 || persistable >= std::ssize(map.persistables)) return std::nullopt;
  const auto found = std::ranges::find(table.columns(), map.persistables[persistable].name,
                                       &update::KeyColumn::name);
  if (found == table.columns().end()) return std::nullopt;
  return found - table.columns().begin();
}

}  // namespace

update::HashedBlock* PserverMachine::HashedBlockAt(int index) const {
  return index >= 0 && index < std::ssize(shard_.arena().blocks) ? shard_.hashed(index) : nullptr;
}

absl::Status PserverMachine::AssignKeys(Seat& seat, const Header& header, Bytes payload) {
  update::HashedBlock* const table = HashedBlockAt(header.index);
  const std::optional<size_t> column =
      table == nullptr ? std::nullopt : FindColumn(*table, map_, header.step);
  if (!column || saves_.is_paused || !stepping_.empty() || header.size <= 0 ||
      header.size > std::ssize(payload) / 8) {
    return Unexpected(header);
  }
  const std::span<const int64_t> codes = protocol::ItemsOf<int64_t>(payload).first(header.size);
  RETURN_IF_ERROR(CheckRows(codes, table->owned()));
  const update::KeyColumn& target = table->columns()[*column];
  const Bytes rows = payload.subspan(codes.size_bytes());
  absl::Status status;
  if (std::ssize(rows) != header.size * target.row_bytes()) {
    status = BadInput(Quote(target.name()), " has ", Counted(target.width(), "number"),
                      " for each key, unlike what is loaded");
  }
  std::vector<const std::byte*> values(*column + 1);
  for (size_t i = 0; status.ok() && i < codes.size(); ++i) {
    values.back() = rows.data() + i * target.row_bytes();
    status = table->Assign(codes[i], values);
  }
  To(*seat.peer).Add({Kind::kAssigned});
  status.Update(table->EnforceCap());
  if (!status.ok()) FailByItself(status);
  return absl::OkStatus();
}

absl::Status PserverMachine::RetainKeys(Seat& seat, const Header& header, Bytes payload) {
  update::HashedBlock* const table = HashedBlockAt(header.index);
  if (table == nullptr || saves_.is_paused || !stepping_.empty() ||
      !table->owned().HasRow(header.offset)) {
    return Unexpected(header);
  }
  const std::span<const int64_t> codes = protocol::ItemsOf<int64_t>(payload);
  RETURN_IF_ERROR(CheckRows(codes, table->owned()));
  for (int64_t i = 0; i < header.size && table->owned().HasRow(header.offset + i); ++i) {
    table->Retain(header.offset + i, codes);
  }
  To(*seat.peer).Add({Kind::kAssigned});
  return absl::OkStatus();
}

absl::Status PserverMachine::SendKeys(Seat& seat, const Header& header) {
  const update::HashedBlock* const table = HashedBlockAt(header.index);
  if (table == nullptr || !table->owned().HasRow(header.offset)) return Unexpected(header);
  const std::optional<size_t> column = FindColumn(*table, map_, header.step);
  if (!column && header.step != protocol::kCodesColumn) return Unexpected(header);
  const int64_t key_bytes = column ? table->columns()[*column].row_bytes() : 8;
  std::vector<int64_t> codes;
  int64_t shard = header.offset;
  while (table->owned().HasRow(shard) && key_bytes * std::ssize(codes) < protocol::kChunkBytes) {
    table->ListCodes(shard++, codes);
  }
  std::byte* out =
      To(*seat.peer)
          .Reserve({.kind = Kind::kKeys, .offset = shard}, key_bytes * std::ssize(codes))
          .data();
  for (const int64_t& code : codes) {
    const Bytes values =
        column ? table->ValuesOf(code, *column) : std::as_bytes(std::span(&code, 1));
    out = std::ranges::copy(values, out).out;
  }
  return absl::OkStatus();
}

}  // namespace blockmap::server

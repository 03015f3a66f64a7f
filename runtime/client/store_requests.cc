#include "runtime/client/store_requests.h"

#include <algorithm>

#include "absl/algorithm/container.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/keys.h"
#include "plan/program/program.h"
#include "runtime/memory/arenas.h"

namespace blockmap::client {
namespace {

const std::string& OwnerName(const Persistable& persistable) {
  return persistable.kind == PersistableClass::kState ? persistable.parameter : persistable.name;
}

const Block& BlockOfShard(const Variable& table, int64_t shard) {
  return table.blocks[BlockIndexAt(table, shard * table.row_elements())];
}

}  // namespace

StoreRequests::StoreRequests(const BlockMap& map) : map_(map) {
  for (int index = 0; index < std::ssize(map.persistables); ++index) {
    persistables_[map.persistables[index].name] = index;
  }
}

absl::StatusOr<int> StoreRequests::FindPersistable(const std::string& name) const {
  const auto found = persistables_.find(name);
  if (found == persistables_.end()) return BadInput("the map has no ", Quote(name));
  return found->second;
}

const Variable* StoreRequests::OwnerOf(const Persistable& persistable) const {
  const auto found = std::ranges::find(map_.variables, OwnerName(persistable), &Variable::name);
  return found == map_.variables.end() ? nullptr : &*found;
}

absl::StatusOr<StoreRequests::Range> StoreRequests::FindRange(const std::string& persistable,
                                                              int64_t offset_elements,
                                                              int64_t bytes) const {
  ASSIGN_OR_RETURN(const int index, FindPersistable(persistable));
  const Persistable& wanted = map_.persistables[index];
  const Variable* const variable = OwnerOf(wanted);
  if (variable != nullptr && variable->hashing) {
    return BadInput(Quote(variable->name),
                    " is a hashed table, so it has keys and no ranges; an export --with-state has "
                    "its optimizer's state");
  }
  const std::optional<DataType> dtype = DataTypeNamed(wanted.dtype);
  if (!dtype || (variable == nullptr && wanted.pserver < 0)) {
    return BadInput("no pserver holds ", Quote(persistable));
  }
  const int64_t unit = DataTypeBytes(*dtype);
  const int64_t elements = ElementCount(wanted.shape).value_or(0);
  if (offset_elements < 0 || bytes % unit != 0 || bytes / unit > elements - offset_elements) {
    return BadInput(Quote(persistable), " has ", Counted(elements, "element"), " of ", wanted.dtype,
                    ", so ", bytes, " bytes from element ", offset_elements,
                    " are not a range of it");
  }
  return Range{index, variable, unit, offset_elements, bytes};
}

void StoreRequests::TakePiece(Range& left, wire::Range& piece, StoreRequest& request) const {
  int64_t size = std::min(left.bytes, wire::kMaxRangeBytes) / left.element_bytes;
  if (left.variable == nullptr) request.replicated = &map_.persistables[left.persistable];
  if (left.variable != nullptr) {
    const Block& block = left.variable->blocks[BlockIndexAt(*left.variable, left.offset_elements)];
    size = std::min(size, block.offset_elements + block.size_elements - left.offset_elements);
    request.block = &block;
  }
  piece.set_persistable(left.persistable);
  piece.set_offset_elements(left.offset_elements);
  piece.set_size_elements(size);
  piece.set_is_replicated(left.variable == nullptr);
  left.offset_elements += size;
  left.bytes -= size * left.element_bytes;
}

StoreRequest StoreRequests::ReadSome(Range& left) const {
  StoreRequest request;
  TakePiece(left, *request.message.mutable_read_range(), request);
  request.max_reply_bytes = request.message.read_range().size_elements() * left.element_bytes;
  return request;
}

StoreRequest StoreRequests::WriteSome(Range& left, wire::Bytes values) const {
  values = values.last(left.bytes);
  StoreRequest request = {.writes = true};
  TakePiece(left, *request.message.mutable_write_range(), request);
  request.attachment = wire::Buffer::CopyOf(values.first(values.size() - left.bytes));
  return request;
}

absl::StatusOr<StoreRequests::Column> StoreRequests::FindColumn(
    const std::string& persistable) const {
  ASSIGN_OR_RETURN(const int index, FindPersistable(persistable));
  const Variable* const table = OwnerOf(map_.persistables[index]);
  if (table != nullptr && table->hashing) return Column{table, index};
  return BadInput(Quote(OwnerName(map_.persistables[index])), " is not a hashed table");
}

StoreRequest StoreRequests::ReadKeys(const Column& column, int64_t first_shard) {
  const Block& block = BlockOfShard(*column.table, first_shard);
  StoreRequest request = {.block = &block, .max_reply_bytes = wire::kMaxKeyBytes};
  wire::ReadKeys& read = *request.message.mutable_read_keys();
  read.set_block(block.id);
  if (column.persistable) read.set_persistable(*column.persistable);
  read.set_first_shard(first_shard);
  return request;
}

std::vector<StoreRequest> StoreRequests::WriteKeys(const Column& column,
                                                   std::span<const KeyedRow> rows) {
  const auto block_of = [&](const KeyedRow& row) {
    return &BlockOfShard(*column.table, ShardOfCode(row.first));
  };
  std::vector<StoreRequest> requests;
  while (!rows.empty()) {
    const Block* const block = block_of(rows.front());
    const std::span<const KeyedRow> part(rows.begin(),
                                         std::ranges::upper_bound(rows, block, {}, block_of));
    rows = rows.subspan(part.size());
    StoreRequest& request = requests.emplace_back();
    request.block = block;
    request.writes = true;
    wire::WriteKeys& write = *request.message.mutable_write_keys();
    write.set_block(block->id);
    write.set_persistable(*column.persistable);
    write.set_keys(std::ssize(part));
    const size_t key_bytes = sizeof(int64_t) + part.front().second.size();
    std::byte* out = wire::Reuse(request.attachment, part.size() * key_bytes).bytes.data();
    for (const KeyedRow& row : part) {
      out = absl::c_copy(std::as_bytes(std::span(&row.first, 1)), out);
    }
    for (const KeyedRow& row : part) out = absl::c_copy(row.second, out);
  }
  return requests;
}

StoreRequest StoreRequests::RetainSomeKeys(const Variable& table, int64_t& next_shard,
                                           std::span<const int64_t>& codes) {
  const Block& block = BlockOfShard(table, next_shard);
  int64_t end = (block.offset_elements + block.size_elements) / table.row_elements();
  constexpr size_t kCodesAtATime = wire::kChunkBytes / sizeof(int64_t);
  if (codes.size() > kCodesAtATime) end = std::min(end, ShardOfCode(codes[kCodesAtATime]) + 1);
  const std::span<const int64_t> part(codes.begin(),
                                      std::ranges::lower_bound(codes, end, {}, ShardOfCode));
  StoreRequest request = {
      .block = &block, .writes = true, .attachment = wire::Buffer::CopyOf(std::as_bytes(part))};
  wire::RetainKeys& retain = *request.message.mutable_retain_keys();
  retain.set_block(block.id);
  retain.set_first_shard(next_shard);
  retain.set_shards(end - next_shard);
  next_shard = end;
  codes = codes.subspan(part.size());
  return request;
}

}  // namespace blockmap::client

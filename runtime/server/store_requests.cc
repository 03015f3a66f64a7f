#include "runtime/server/store_requests.h"

#include <algorithm>

#include "absl/algorithm/container.h"
#include "base/status.h"
#include "base/text.h"
#include "runtime/store/written_values.h"

namespace blockmap::server {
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

absl::Status AssignRows(update::HashedBlock& table, size_t column, std::span<const int64_t> codes,
                        wire::Bytes rows) {
  const update::KeyColumn& target = table.columns()[column];
  if (std::ssize(rows) != std::ssize(codes) * target.row_bytes()) {
    return BadInput(Quote(target.name()), " has ", Counted(target.width(), "number"),
                    " for each key, unlike what is loaded");
  }
  std::vector<const std::byte*> values(column + 1);
  for (size_t i = 0; i < codes.size(); ++i) {
    values.back() = rows.data() + i * target.row_bytes();
    RETURN_IF_ERROR(table.Assign(codes[i], values));
  }
  return table.EnforceCap();
}

}  // namespace

bool StoreRequests::IsRead(const wire::Control& message) {
  return message.has_read_range() || message.has_read_keys();
}

int64_t StoreRequests::MaxWrittenBytes(const wire::Control& message) {
  if (message.has_retain_keys()) return wire::kMaxKeyBytes;
  return message.has_write_range() || message.has_write_keys() ? wire::kMaxRangeBytes : 0;
}

absl::Status StoreRequests::Take(TrainerSlot& slot, const Envelope& envelope) {
  ASSIGN_OR_RETURN(Work work, WorkFor(envelope));
  const auto answer = std::make_shared<Answer>();
  auto reply = [this, &slot, answer, memory = slot.inbox->memory(),
                request = envelope.request](const absl::Status& result) {
    --slot.requests;
    if (!answer->fault.ok()) return host_.Blame(slot.rank, answer->fault);
    if (!result.ok()) return host_.Fail(result);
    if (!slot.IsStill(memory)) return;
    const wire::Message message;
    message->mutable_reply()->set_next_shard(answer->next_shard);
    slot.connection->Send(*message, request, wire::PayloadOf(answer->bytes));
  };
  auto run = [this, answer, work = std::move(work)] {
    RETURN_IF_ERROR(work(*answer));
    return host_.shard.CheckDevice();
  };
  ++slot.requests;
  if (IsRead(envelope.message)) {
    scheduler_.Submit(StoreTask::Access::kRead, std::move(run), std::move(reply));
  } else {
    held_writes_.emplace_back(
        [this, run, reply] { scheduler_.Submit(StoreTask::Access::kWrite, run, reply); });
  }
  return absl::OkStatus();
}

void StoreRequests::StartWrites() {
  for (const std::function<void()>& start : held_writes_) start();
  held_writes_.clear();
}

absl::StatusOr<StoreRequests::Work> StoreRequests::WorkFor(const Envelope& envelope) const {
  switch (envelope.message.body_case()) {
    case wire::Control::kReadRange:
      return ReadRange(envelope.message);
    case wire::Control::kWriteRange:
      return WriteRange(envelope);
    case wire::Control::kReadKeys:
      return ReadKeys(envelope.message);
    case wire::Control::kWriteKeys:
      return WriteKeys(envelope);
    case wire::Control::kRetainKeys:
      return RetainKeys(envelope);
    default:
      return wire::Unexpected(envelope.message);
  }
}

absl::StatusOr<StoreRequests::Work> StoreRequests::ReadRange(const wire::Control& message) const {
  const wire::Range& range = message.read_range();
  ASSIGN_OR_RETURN(
      const wire::Bytes values,
      host_.shard.Range(range.persistable(), range.offset_elements(), range.size_elements()));
  if (std::ssize(values) > wire::kMaxRangeBytes) return wire::Unexpected(message);
  return Work([this, values](Answer& answer) {
    host_.shard.Read(values, wire::Reuse(answer.bytes, values.size()).bytes.data());
    return absl::OkStatus();
  });
}

absl::StatusOr<StoreRequests::Work> StoreRequests::WriteRange(const Envelope& envelope) const {
  const wire::Range& range = envelope.message.write_range();
  const absl::StatusOr<std::span<std::byte>> values =
      host_.shard.Range(range.persistable(), range.offset_elements(), range.size_elements());
  // The map does not say which pservers hold replicated state, so all are sent it.
  if (!values.ok() && range.is_replicated()) return Work([](Answer&) { return absl::OkStatus(); });
  RETURN_IF_ERROR(values.status());
  if (values->empty() || values->size() != wire::BytesOf(envelope.attachment).size()) {
    return wire::Unexpected(envelope.message);
  }
  return Work([this, &written = host_.map().persistables[range.persistable()], to = *values, range,
               from = envelope.attachment](Answer& /*answer*/) {
    RETURN_IF_ERROR(update::CheckHasNoNan(written.name, written.dtype, from->bytes()));
    host_.shard.Write(to, from->bytes().data());
    host_.shard.NoteWrite(range.persistable(), range.offset_elements(), range.size_elements());
    return absl::OkStatus();
  });
}

update::HashedBlock* StoreRequests::FindTable(int64_t block_id) const {
  const std::optional<int> block = host_.shard.arena().Find(block_id);
  return block ? host_.shard.hashed(*block) : nullptr;
}

absl::StatusOr<StoreRequests::Work> StoreRequests::ReadKeys(const wire::Control& message) const {
  const wire::ReadKeys& request = message.read_keys();
  const update::HashedBlock* const table = FindTable(request.block());
  if (table == nullptr || !table->owned().HasRow(request.first_shard())) {
    return wire::Unexpected(message);
  }
  std::optional<size_t> column;
  if (request.has_persistable()) {
    column = FindColumn(*table, host_.map(), request.persistable());
    if (!column) return wire::Unexpected(message);
  }
  return Work([table, column, first = request.first_shard()](Answer& answer) {
    const int64_t key_bytes = column ? table->columns()[*column].row_bytes() : sizeof(int64_t);
    std::vector<int64_t> codes;
    int64_t& shard = answer.next_shard = first;
    while (table->owned().HasRow(shard) && key_bytes * std::ssize(codes) < wire::kChunkBytes) {
      table->ListCodes(shard++, codes);
    }
    std::byte* out = wire::Reuse(answer.bytes, key_bytes * codes.size()).bytes.data();
    for (const int64_t& code : codes) {
      const wire::Bytes values =
          column ? table->ValuesOf(code, *column) : std::as_bytes(std::span(&code, 1));
      out = absl::c_copy(values, out);
    }
    return absl::OkStatus();
  });
}

absl::StatusOr<StoreRequests::Work> StoreRequests::WriteKeys(const Envelope& envelope) const {
  const wire::WriteKeys& request = envelope.message.write_keys();
  update::HashedBlock* const table = FindTable(request.block());
  const std::optional<size_t> column =
      table == nullptr ? std::nullopt : FindColumn(*table, host_.map(), request.persistable());
  const std::span<const int64_t> items = wire::ItemsOf<int64_t>(wire::BytesOf(envelope.attachment));
  if (!column || request.keys() <= 0 || request.keys() > std::ssize(items)) {
    return wire::Unexpected(envelope.message);
  }
  return Work([table, column = *column, codes = items.first(request.keys()),
               payload = envelope.attachment](Answer& answer) {
    answer.fault = CheckRows(codes, table->owned());
    if (!answer.fault.ok()) return absl::OkStatus();
    return AssignRows(*table, column, codes, payload->bytes().subspan(codes.size_bytes()));
  });
}

absl::StatusOr<StoreRequests::Work> StoreRequests::RetainKeys(const Envelope& envelope) const {
  const wire::RetainKeys& request = envelope.message.retain_keys();
  update::HashedBlock* const table = FindTable(request.block());
  if (table == nullptr || !table->owned().HasRow(request.first_shard())) {
    return wire::Unexpected(envelope.message);
  }
  return Work([table, first = request.first_shard(), shards = request.shards(),
               payload = envelope.attachment](Answer& answer) {
    const std::span<const int64_t> codes = wire::ItemsOf<int64_t>(wire::BytesOf(payload));
    answer.fault = CheckRows(codes, table->owned());
    for (int64_t i = 0; answer.fault.ok() && i < shards && table->owned().HasRow(first + i); ++i) {
      table->Retain(first + i, codes);
    }
    return absl::OkStatus();
  });
}

}  // namespace blockmap::server

#include "runtime/client/lookups.h"

#include "base/status.h"
#include "base/text.h"
#include "runtime/client/gradients.h"

namespace blockmap::client {
namespace {

// Enough for this step's lookups, the last step's, whose graph may live on, and the next one's.
constexpr size_t kMaxKeptBatches = 8;

absl::Status WaitFirst(const Variable& table) {
  return BadInput("call Wait before asking for more rows of ", Quote(table.name));
}

}  // namespace

std::shared_ptr<RowBatch> Lookups::SpareBatch(int variable) {
  std::vector<std::shared_ptr<RowBatch>>& batches = tables_[variable].batches;
  for (const std::shared_ptr<RowBatch>& batch : batches) {
    if (batch.use_count() == 1) return batch;
  }
  auto batch = std::make_shared<RowBatch>();
  if (batches.size() < kMaxKeptBatches) batches.push_back(batch);
  return batch;
}

absl::Status Lookups::CheckCanRead(int variable) const {
  const Variable& wanted = map_.variables[variable];
  if (requests_.awaits_any_done()) return WaitFirst(wanted);
  if (!steps_.IsBeingUpdated(variable)) return absl::OkStatus();
  return BadInput(Quote(wanted.name), " is being updated; ask for its rows after Pull and Wait");
}

absl::Status Lookups::Pull(int variable, std::shared_ptr<RowBatch> batch, std::byte* scatter_to) {
  RETURN_IF_ERROR(CheckCanRead(variable));
  return Ask(variable, std::move(batch), scatter_to);
}

absl::Status Lookups::Prefetch(int variable, std::shared_ptr<RowBatch> batch) {
  if (steps_.is_in_step() || steps_.is_finished()) {
    return BadInput("rows are prefetched after a step's Pull, and not after Finish");
  }
  RETURN_IF_ERROR(Ask(variable, batch, nullptr));
  ++batch->readers;
  if (!std::exchange(tables_[variable].prefetched, std::move(batch))) {
    prefetched_.push_back(variable);
  }
  return absl::OkStatus();
}

void Lookups::ForgetPrefetched() {
  for (const int variable : prefetched_) --std::exchange(tables_[variable].prefetched, {})->readers;
  prefetched_.clear();
}

absl::Status Lookups::Ask(int variable, std::shared_ptr<RowBatch> batch, std::byte* scatter_to) {
  const Variable& wanted = map_.variables[variable];
  Table& table = tables_[variable];
  if (table.is_undelivered) return WaitFirst(wanted);
  if (table.last != nullptr && table.last->readers > 0) table.last->KeepOwnCopy();
  table.last = std::move(batch);
  RowBatch& asked = *table.last;
  asked.KeepValuesIn(links_.can_share_answers() ? buffers_.RoomForRows(variable, false)
                                                : std::span<std::byte>());
  if (asked.ids().parts().empty()) return absl::OkStatus();
  table.is_undelivered = true;
  table.scatter_to = scatter_to;
  undelivered_.push_back(variable);
  Send(variable);
  return absl::OkStatus();
}

void Lookups::Resend() {
  for (const int variable : undelivered_) Send(variable);
}

void Lookups::OnNewLayout() {
  ForgetPrefetched();
  undelivered_.clear();
  for (Table& table : tables_) {
    if (table.last != nullptr && table.last->readers > 0) table.last->KeepOwnCopy();
    table = {std::move(table.batches)};
  }
}

void Lookups::Send(int variable) {
  const Variable& wanted = map_.variables[variable];
  const RowBatch& asked = *tables_[variable].last;
  for (const RowBatch::Part& part : asked.ids().parts()) {
    const int pserver = links_.roster().PrimaryOf(wanted.blocks[part.block]);
    wire::Header header =
        HeaderOfRows(wire::Kind::kLookup, wanted, asked, part, pserver, links_, buffers_);
    std::span<std::byte> values = asked.ValuesOf(part);
    if (header.encoding == wire::Encoding::kShared) {
      links_.AddTraffic({.received_bytes = std::ssize(std::exchange(values, {}))});
    }
    header.request =
        requests_.Add({.pserver = pserver, .answer = Requests::Answer::kRows, .rows = values});
    links_.Send(pserver, header, wire::Payload{std::as_bytes(asked.ids().RowsOf(part))});
  }
}

absl::StatusOr<wire::Destination> Lookups::Place(int pserver, const wire::Header& header) {
  const Requests::Request* const request =
      requests_.Find(pserver, header.request, Requests::Answer::kRows);
  if (request == nullptr) return wire::Unexpected(header);
  return wire::Destination{request->rows};
}

void Lookups::Deliver() {
  for (const int variable : undelivered_) {
    Table& table = tables_[variable];
    table.is_undelivered = false;
    table.last->Unpack();
    if (table.scatter_to != nullptr)
      table.last->Scatter(table.last->ids().slots(), table.scatter_to);
  }
  undelivered_.clear();
}

}  // namespace blockmap::client

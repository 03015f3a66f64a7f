#include "runtime/client/lookups.h"

#include "base/status.h"
#include "base/text.h"
#include "runtime/client/gradients.h"

namespace blockmap::client {

absl::Status Lookups::Pull(int variable, RowBatch& batch, std::span<std::byte> rows) {
  const Variable& wanted = map_.variables[variable];
  Table& table = tables_[variable];
  if (requests_.awaits_any_done() || table.undelivered_to != nullptr) {
    return BadInput("call Wait before asking for more rows of ", Quote(wanted.name));
  }
  if (steps_.IsBeingUpdated(variable)) {
    return BadInput(Quote(wanted.name), " is being updated; ask for its rows after Pull and Wait");
  }
  std::swap(table.batch, batch);
  if (rows.empty()) return absl::OkStatus();
  table.batch.KeepValuesIn(buffers_.RoomForRows(variable, false));
  table.undelivered_to = rows.data();
  undelivered_.push_back(variable);
  for (const RowBatch::Part& part : table.batch.parts()) {
    const int pserver = wanted.blocks[part.block].pserver;
    wire::Header header =
        HeaderOfRows(wire::Kind::kLookup, wanted, table.batch, part, links_, buffers_);
    std::span<std::byte> values = table.batch.ValuesOf(part);
    if (header.encoding == wire::Encoding::kShared) {
      links_.AddTraffic({.received_bytes = std::ssize(std::exchange(values, {}))});
    }
    header.request =
        requests_.Add({.pserver = pserver, .answer = Requests::Answer::kRows, .rows = values});
    links_.To(pserver).Send(header, {std::as_bytes(table.batch.RowsOf(part))});
  }
  return absl::OkStatus();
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
    table.batch.Scatter(std::exchange(table.undelivered_to, nullptr));
  }
  undelivered_.clear();
}

}  // namespace blockmap::client

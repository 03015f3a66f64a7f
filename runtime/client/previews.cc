#include "runtime/client/previews.h"

#include "plan/keys.h"

namespace blockmap::client {

Previews::Previews(const BlockMap& map, const JobFacts& facts, Buffers& buffers,
                   PserverLinks& links, Requests& requests, const Steps& steps)
    : map_(map), job_(facts), buffers_(buffers), links_(links), requests_(requests), steps_(steps) {
  Reset();
}

void Previews::Reset() {
  size_t blocks = 0;
  for (const Variable& variable : map_.variables) blocks += variable.blocks.size();
  answers_.assign(blocks, {});
}

absl::StatusOr<wire::Destination> Previews::Place(int pserver, const wire::Header& header) {
  const PserverArena& arena = buffers_.arena(pserver);
  const std::optional<int> block = arena.Find(header.block);
  if (!block || requests_.Find(pserver, header.request, Requests::Answer::kPreviewed) == nullptr ||
      std::exchange(answers_[header.block].has_come, true)) {
    return wire::Unexpected(header);
  }
  const OwnedBlock& owned = arena.blocks[*block];
  if (owned.variable->push_rows) {
    const int64_t limit = owned.max_ids() * (owned.variable->hashing ? map_.trainers : 1);
    if (header.size < 0 || header.size > limit) return wire::Unexpected(header);
    Answer& answer = answers_[header.block];
    answer.row_count = header.size;
    return wire::Reuse(answer.rows, header.size * (sizeof(int64_t) + owned.row_bytes()));
  }
  if (owned.variable->pull_rows) return wire::Unexpected(header);
  if (links_[pserver].shares_memory && !job_.is_resilient) {
    links_.AddTraffic({.received_bytes = owned.bytes()});
    return wire::Destination{};
  }
  return wire::Destination{
      buffers_.Combined(owned.variable_index).subspan(owned.offset_bytes(), owned.bytes())};
}

absl::Status Previews::OnPreviewed(int pserver, const Envelope& envelope) {
  if (!requests_.Complete(pserver, envelope.request, Requests::Answer::kPreviewed)) {
    return wire::Unexpected(envelope.message);
  }
  facts_ = envelope.message.previewed();
  return absl::OkStatus();
}

std::optional<int64_t> Previews::awaited_after_collectives() const {
  if (!other_waits_ || other_waits_->begun() != steps_.round()) return std::nullopt;
  return other_waits_->collectives();
}

void Previews::AppendRows(const Variable& table, const Block& block, Preview::Rows& rows) const {
  const Answer& answer = answers_[block.id];
  const wire::Bytes payload = wire::BytesOf(answer.rows);
  const size_t id_bytes = answer.row_count * sizeof(int64_t);
  const int64_t first_row = block.offset_elements / table.row_elements();
  for (const int64_t id : wire::ItemsOf<int64_t>(payload.first(id_bytes))) {
    rows.ids.push_back(table.hashing ? KeyOfCode(id) : first_row + id);
  }
  const wire::Bytes values = payload.subspan(id_bytes);
  rows.values.insert(rows.values.end(), values.begin(), values.end());
}

Preview Previews::Take() {
  Preview preview = {.trainers = facts_.trainers(),
                     .askers = facts_.askers(),
                     .first_asker = facts_.first_asker(),
                     .has_equal_samples = facts_.has_equal_samples()};
  for (int index = 0; index < std::ssize(map_.variables); ++index) {
    const Variable& variable = map_.variables[index];
    Preview::Rows rows = {.variable = index};
    bool is_present = false;
    for (const Block& block : variable.blocks) {
      if (!std::exchange(answers_[block.id].has_come, false)) continue;
      is_present = true;
      if (variable.push_rows) AppendRows(variable, block, rows);
    }
    if (is_present && variable.push_rows) preview.by_rows.push_back(std::move(rows));
    if (is_present && !variable.push_rows) preview.dense.push_back(index);
  }
  return preview;
}

}  // namespace blockmap::client

#include "runtime/pserver/status_report.h"

#include "runtime/memory/usage.h"

namespace blockmap::pserver {

void FillStatus(const server::Server& server, const update::Shard& shard, wire::Status& status) {
  status.set_step(server.steps());
  status.set_resident_bytes(ResidentBytes());
  for (const server::TrainerSlot& slot : server.trainers().slots()) {
    const TrainerTotals totals = slot.totals();
    wire::Status::Trainer& trainer = *status.add_trainers();
    trainer.set_steps(slot.steps);
    trainer.set_wait_seconds(totals.wait_seconds);
    trainer.set_bytes_in(totals.bytes_in);
    trainer.set_bytes_out(totals.bytes_out);
    status.set_bytes_in(status.bytes_in() + totals.bytes_in);
    status.set_bytes_out(status.bytes_out() + totals.bytes_out);
  }
  const Variable* last = nullptr;
  for (const update::HashedBlock* block : shard.hashed_blocks()) {
    // A pserver may have several blocks of a table, and they are next to each other.
    const Variable& variable = *block->owned().variable;
    if (std::exchange(last, &variable) != &variable) status.add_tables()->set_name(variable.name);
    wire::Status::Table& table = *status.mutable_tables()->rbegin();
    const Hashing& rules = *variable.hashing;
    const update::TableCounters& counters = block->counters();
    table.set_keys(table.keys() + counters.keys);
    table.set_max_keys(table.max_keys() + rules.max_bytes / rules.key_bytes / Hashing::kShards *
                                              block->owned().rows());
    table.set_bytes(table.keys() * rules.key_bytes);
    table.set_admissions(table.admissions() + counters.admissions);
    table.set_evictions(table.evictions() + counters.evictions);
    // In this order, so that a lookup that is under way cannot make more hits than lookups.
    table.set_hits(table.hits() + counters.hits);
    table.set_lookups(table.lookups() + counters.lookups);
  }
}

}  // namespace blockmap::pserver

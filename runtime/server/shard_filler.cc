#include "runtime/server/shard_filler.h"

#include <algorithm>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "runtime/connection/epochs.h"
#include "runtime/server/block_source.h"
#include "runtime/wire/text.h"

namespace blockmap::server {
namespace {

// The next pass fetches what has changed since a part was begun, so parts are short.
constexpr int64_t kPartElements = int64_t{4} << 20;
constexpr int64_t kPartShards = 32;
constexpr int kMaxUnwrittenAnswers = 4;

absl::Status BadAnswer() { return absl::DataLossError("a pserver's answer does not fit"); }

absl::Status MergeShards(update::HashedBlock& table, int64_t first, const wire::Fetched& fetched,
                         wire::Bytes bytes) {
  int64_t row_bytes = 0;
  for (const update::KeyColumn& column : table.columns()) row_bytes += column.row_bytes();
  if (fetched.shards_size() != fetched.count()) return BadAnswer();
  for (const wire::Fetched::Shard& shard : fetched.shards()) {
    const checkpoint::KeyCounts counts = {shard.rows(), shard.waiting()};
    if (std::min(counts.rows, counts.waiting) < 0 ||
        std::max(counts.rows, counts.waiting) > std::ssize(bytes) ||
        checkpoint::KeyShard::Bytes(counts, row_bytes) > std::ssize(bytes)) {
      return BadAnswer();
    }
    RETURN_IF_ERROR(table.Merge(first++, {const_cast<std::byte*>(bytes.data()), counts},
                                shard.is_whole(), fetched.clock()));
    bytes = bytes.subspan(checkpoint::KeyShard::Bytes(counts, row_bytes));
  }
  return absl::OkStatus();
}

}  // namespace

ShardFiller::ShardFiller(connection::Node& node, update::Shard& shard, const BlockMap& current,
                         const wire::Epoch& epoch)
    : node_(node), shard_(shard), epoch_(epoch) {
  const Roster roster = connection::RosterOf(epoch);
  const std::vector<Persistable>& persistables = shard.map().persistables;
  for (const update::Holding& holding : shard.Holdings()) {
    const Part whole = {holding.persistable - persistables.data(),
                        holding.offset_elements,
                        std::ssize(holding.values) / holding.element_bytes,
                        holding,
                        nullptr,
                        ChangesByRows(shard, holding)};
    if (whole.count == 0) continue;
    if (holding.block < 0) {
      sources_[roster.PrimaryOf(current.persistables[whole.persistable])].parts.push_back(whole);
      continue;
    }
    const Variable& variable =
        current.variables[shard.arena().blocks[holding.block].variable_index];
    if (holding.persistable->shape == variable.shape || variable.blocks.size() > 1) {
      AddParts(whole, variable, 1, roster);
    } else {
      sources_[roster.PrimaryOf(variable.blocks.front())].parts.push_back(whole);
    }
  }
  for (update::HashedBlock* table : shard.hashed_blocks()) {
    const OwnedBlock& owned = table->owned();
    const auto found = std::ranges::find(persistables, owned.variable->name, &Persistable::name);
    AddParts({found - persistables.begin(), owned.first_row(), owned.rows(), {}, table, true},
             current.variables[owned.variable_index], owned.row_elements, roster);
  }
}

// `unit` is the elements that the part counts as one.
void ShardFiller::AddParts(const Part& whole, const Variable& variable, int64_t unit,
                           const Roster& roster) {
  const int64_t width = variable.row_elements();
  const int64_t most =
      whole.table != nullptr ? kPartShards : std::max<int64_t>(kPartElements / width, 1) * width;
  Part part = whole;
  for (const int64_t end = whole.first + whole.count; part.first < end; part.first += part.count) {
    const Block& block = variable.blocks[BlockIndexAt(variable, part.first * unit)];
    const int64_t block_end = (block.offset_elements + block.size_elements) / unit;
    part.count = std::min(std::min(end, block_end) - part.first, most);
    sources_[roster.PrimaryOf(block)].parts.push_back(part);
  }
}

void ShardFiller::StartPass(bool is_last) {
  if (sources_.contains(-1)) return Fail(absl::NotFoundError("no pserver has some of the values"));
  is_passing_ = true;
  is_last_ = is_last;
  bytes_ = 0;
  for (auto& [pserver, source] : sources_) {
    source.next = 0;
    if (source.line == 0) source.line = node_.Dial(pserver, epoch_.endpoints(pserver), false);
  }
  AskMore();
}

std::optional<absl::StatusOr<int64_t>> ShardFiller::result() const {
  if (!failure_.ok()) return failure_;
  if (is_passing_ || unwritten_ > 0) return std::nullopt;
  return bytes_;
}

void ShardFiller::Stop() {
  is_passing_ = false;
  for (const auto& each : std::exchange(sources_, {})) node_.HangUp(each.second.line);
}

void ShardFiller::Fail(const absl::Status& failure) {
  failure_.Update(failure);
  Stop();
}

bool ShardFiller::HasLine(int line) const {
  return std::ranges::any_of(sources_, [&](const auto& each) { return each.second.line == line; });
}

void ShardFiller::OnOpened(Connection& connection) {
  node_.OpenErrand(connection);
  sources_.at(connection.peer()->index).connection = &connection;
  AskMore();
}

void ShardFiller::AskMore() {
  if (!is_passing_) return;
  bool is_complete = true;
  for (auto& [pserver, source] : sources_) {
    while (source.next < source.parts.size() && !is_last_ &&
           !source.parts[source.next].is_copied_ahead) {
      ++source.next;
    }
    const bool has_more = source.next < source.parts.size();
    is_complete &= !has_more;
    if (!has_more || source.connection == nullptr || source.is_asked ||
        unwritten_ >= kMaxUnwrittenAnswers) {
      continue;
    }
    const Part& part = source.parts[source.next];
    const wire::Message message;
    wire::Fetch& fetch = *message->mutable_fetch();
    fetch.set_epoch(epoch_.number());
    fetch.set_persistable(part.persistable);
    fetch.set_first(part.first + source.covered);
    fetch.set_count(part.count - source.covered);
    if (part.since) fetch.set_since(*part.since);
    source.connection->Send(*message);
    source.is_asked = true;
  }
  if (!is_complete) return;
  is_passing_ = false;
  if (is_last_) Submit([this] { return shard_.MoveToDevice(); });
}

void ShardFiller::Submit(std::function<absl::Status()> work) {
  ++unwritten_;
  scheduler_.Submit(StoreTask::Access::kWrite, std::move(work), [this](const absl::Status& result) {
    --unwritten_;
    result.ok() ? AskMore() : Fail(result);
  });
}

void ShardFiller::OnControl(const Connection& connection, const Envelope& envelope) {
  const wire::Control& message = envelope.message;
  const int pserver = connection.peer()->index;
  const absl::Status status =
      message.has_fetched()
          ? OnFetched(sources_.at(pserver), envelope)
          : absl::UnavailableError(absl::StrCat("pserver ", pserver, " does not give its values: ",
                                                wire::Printable(message.refuse().text())));
  status.ok() ? AskMore() : Fail(status);
}

absl::Status ShardFiller::OnFetched(Source& source, const Envelope& envelope) {
  const wire::Fetched& fetched = envelope.message.fetched();
  if (!std::exchange(source.is_asked, false)) return BadAnswer();
  Part& part = source.parts[source.next];
  if (fetched.count() <= 0 || fetched.count() > part.count - source.covered) return BadAnswer();
  if (source.covered == 0) part.next_since = fetched.clock();
  bytes_ += std::ssize(wire::BytesOf(envelope.attachment));
  Submit([this, part, first = part.first + source.covered, fetched, bytes = envelope.attachment] {
    return Write(part, first, fetched, wire::BytesOf(bytes));
  });
  if ((source.covered += fetched.count()) < part.count) return absl::OkStatus();
  if (part.is_copied_ahead) part.since = part.next_since;
  source.covered = 0;
  ++source.next;
  return absl::OkStatus();
}

absl::Status ShardFiller::Write(const Part& part, int64_t first, const wire::Fetched& fetched,
                                wire::Bytes bytes) const {
  if (part.table != nullptr) return MergeShards(*part.table, first, fetched, bytes);
  const update::Holding& holding = *part.holding;
  const std::span<std::byte> range =
      holding.values.subspan((first - holding.offset_elements) * holding.element_bytes,
                             fetched.count() * holding.element_bytes);
  if (!fetched.has_changed_rows()) {
    if (bytes.size() != range.size()) return BadAnswer();
    absl::c_copy(bytes, range.begin());
    return absl::OkStatus();
  }
  if (!part.is_copied_ahead) return BadAnswer();
  const size_t row_bytes =
      shard_.arena().blocks[holding.block].row_elements * holding.element_bytes;
  const size_t count = bytes.size() / (sizeof(int64_t) + row_bytes);
  if (!std::cmp_equal(count, fetched.changed_rows())) return BadAnswer();
  const std::byte* values = bytes.data() + count * sizeof(int64_t);
  for (const int64_t row : wire::ItemsOf<int64_t>(bytes).first(count)) {
    if (static_cast<uint64_t>(row) >= range.size() / row_bytes) return BadAnswer();
    std::copy_n(std::exchange(values, values + row_bytes), row_bytes, &range[row * row_bytes]);
  }
  return absl::OkStatus();
}

}  // namespace blockmap::server

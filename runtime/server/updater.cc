#include "runtime/server/updater.h"

#include <algorithm>

#include "base/status.h"
#include "base/text.h"
#include "runtime/job/background.h"

namespace blockmap::server {
namespace {

// A few hundred microseconds of work. Less is done at once by the thread that has received it,
// while it is still in that thread's cache.
constexpr int64_t kMaxShortSliceBytes = int64_t{3} << 20;
// A byte of a row that is picked out of a table takes about so many times as long as a dense one.
constexpr int64_t kCostOfRowByte = 4;

}  // namespace

Updater::Updater(const Host& host, StoreScheduler& scheduler, int64_t slice_elements,
                 OnFinal on_final)
    : StoreTask(scheduler, Access::kWrite),
      host_(host),
      scheduler_(scheduler),
      on_final_(std::move(on_final)),
      inbox_of_rank_(host.map().trainers),
      round_(host.shard, slice_elements),
      step_rates_(host.shard) {}

void Updater::Begin(int64_t step, std::span<TrainerSlot* const> slots) {
  step_ = step;
  partials_.clear();
  inboxes_.clear();
  parts_.clear();
  for (TrainerSlot* slot : slots) {
    GradientInbox& inbox = *slot->inbox;
    if (inbox.contribution().samples == 0) continue;
    inboxes_.push_back(inbox_of_rank_[slot->rank] = &inbox);
    parts_.push_back(&inbox.contribution());
  }
  with_news_ = inboxes_;
  rates_ = {};
  first_rate_.reset();
  first_total_.reset();
  state_ = parts_.empty() ? State::kDone : State::kBeginning;
}

void Updater::NoteArrival(const TrainerSlot& slot) {
  GradientInbox* const inbox = inbox_of_rank_[slot.rank];
  if (is_done() || inbox == nullptr) return;
  if (with_news_.empty() || with_news_.back() != inbox) with_news_.push_back(inbox);
}

bool Updater::HasWork() const {
  if (is_pending()) return false;
  if (state_ == State::kRunning) return has_backlog_ || !with_news_.empty();
  return state_ == State::kBeginning || state_ == State::kHasTotals;
}

void Updater::SubmitIfHasWork() {
  if (!HasWork()) return;
  int64_t cost = 0;
  arrivals_.clear();
  for (GradientInbox* inbox : with_news_) {
    inbox->Publish([&](int block, int64_t bytes) {
      arrivals_.push_back({&inbox->contribution(), block});
      cost += bytes * (host_.blocks()[block].variable->push_rows ? kCostOfRowByte : 1);
    });
  }
  with_news_.clear();
  // A later stage, or the rest of a slice that was cut off, may have any size.
  if (has_backlog_ || state_ == State::kHasTotals) {
    cost += host_.shard.arena().bytes + (is_long_ ? kMaxShortSliceBytes + 1 : 0);
  }
  const auto is_pinned = [](const GradientInbox* inbox) { return inbox->memory()->is_pinned(); };
  is_long_ = cost > kMaxShortSliceBytes ||
             (state_ == State::kBeginning && !std::ranges::all_of(inboxes_, is_pinned));
  state_at_start_ = std::exchange(state_, State::kRunning);
  scheduler_.Submit(*this);
}

void Updater::OnStart() { host_.trace.Begin(kStepTrack, "update", step_); }

absl::Status Updater::CheckArrivedRows() {
  for (const Arrival& arrival : arrivals_) {
    const kernels::Source& source = arrival.part->gradients[arrival.block];
    if (source.row_count == 0) continue;
    const std::span<const int64_t> rows(source.rows, source.row_count);
    if (absl::Status fault = CheckRows(rows, host_.blocks()[arrival.block]); !fault.ok()) {
      rank_at_fault_ = arrival.part->rank;
      return fault;
    }
    if (host_.profile != nullptr) host_.profile->Count(arrival.block, rows);
    inbox_of_rank_[arrival.part->rank]->WidenRows(arrival.block);
  }
  return absl::OkStatus();
}

absl::Status Updater::RunSlice() {
  final_ranges_.clear();
  RETURN_IF_ERROR(CheckArrivedRows());
  if (state_at_start_ == State::kBeginning) {
    for (const GradientInbox* inbox : inboxes_) inbox->memory()->PinOnce();
    host_.shard.SetStepNumber(step_);
    round_.Begin(parts_);
  } else if (state_at_start_ == State::kHasTotals) {
    round_.GiveTotals(totals_);
  }
  for (const Arrival& arrival : arrivals_) round_.NoteArrival(arrival.block);
  if (!round_.HasWork()) return absl::OkStatus();
  RETURN_IF_ERROR(round_.Work([&](int block, int64_t begin, int64_t end) {
    final_ranges_.push_back({block, begin, end});
  }));
  if (round_.state() != update::Round::State::kIdle) return absl::OkStatus();
  rates_ = step_rates_.After(parts_);
  first_rate_ = host_.shard.rate();
  const std::vector<update::Total>& totals = host_.shard.compiled().stages.front().totals;
  if (!totals.empty()) first_total_ = totals.front().value->scalar();
  return WriteAssignedBlocks();
}

// A trainer has worked these out with an optimizer of its own.
absl::Status Updater::WriteAssignedBlocks() {
  for (const GradientInbox* inbox : inboxes_) {
    for (const int block : inbox->assigned_blocks()) {
      const OwnedBlock& owned = host_.blocks()[block];
      for (const GradientInbox* other : inboxes_) {
        if (!other->GradientOf(block)) continue;
        return absl::AbortedError(absl::StrCat(
            "trainer ", inbox->contribution().rank, " updates ", Quote(owned.variable->name),
            " itself, but trainer ", other->contribution().rank,
            " leaves that to the pservers; give all trainers the same optimizer"));
      }
      const kernels::Source& source = inbox->contribution().gradients[block];
      const auto* const given = static_cast<const std::byte*>(source.values);
      const std::span<std::byte> values = host_.shard.values(block);
      const int64_t width = owned.row_bytes();
      update::ChangedRows& changed = host_.shard.changed_rows(block);
      if (owned.variable->push_rows) {
        changed.Note({source.rows, static_cast<size_t>(source.row_count)});
      } else {
        changed.NoteAll();
        host_.shard.Write(values, given);
      }
      for (int64_t row = 0; row < source.row_count; ++row) {
        host_.shard.Write(values.subspan(source.rows[row] * width, width), given + row * width);
      }
      final_ranges_.push_back({block, 0, owned.block->size_elements});
    }
  }
  return host_.shard.CheckDevice();
}

void Updater::Run() {
  slice_failure_ = Catching([this] { return RunSlice(); });
}

void Updater::OnFinish() {
  host_.trace.End(kStepTrack);
  if (!slice_failure_.ok() || host_.node.outcome()) {
    state_ = State::kFailed;
    failure_ = slice_failure_;
    if (rank_at_fault_) host_.Blame(*rank_at_fault_, failure_);
    return;
  }
  for (const FinalRange& range : final_ranges_) on_final_(range.block, range.begin, range.end);
  has_backlog_ = round_.HasWork();
  if (round_.state() == update::Round::State::kNeedsTotals) return SendPartialTotals();
  if (round_.state() != update::Round::State::kIdle) return;
  state_ = State::kDone;
  // A slot's inbox may be replaced from now on.
  for (const update::Contribution* part : parts_) inbox_of_rank_[part->rank] = nullptr;
  parts_.clear();
}

void Updater::SendPartialTotals() {
  state_ = State::kAwaitsTotals;
  host_.trace.Begin(kStepTrack, "exchange totals", step_);
  const wire::Message message;
  wire::PartialTotals& partial = *message->mutable_partial_totals();
  partial.set_step(step_);
  partial.set_stage(round_.stage().number);
  partial.set_participants(round_.stage().participants);
  for (const update::Total& total : round_.stage().totals) {
    partial.add_wanted(total.id);
    for (const update::Total::Part& part : total.parts) {
      const kernels::ExactSum& exact = round_.sum(part);
      wire::PartialTotals::Sum& sum = *partial.add_sums();
      sum.set_id(total.id);
      sum.set_first_block(part.first_block->id);
      sum.mutable_limbs()->Add(std::begin(exact.limbs), std::end(exact.limbs));
      sum.set_non_finite_terms(exact.non_finite_terms);
    }
  }
  if (host_.is_resilient) partials_.push_back(partial);
  host_.TellCoordinator(*message);
}

void Updater::RepeatPartialTotals(int64_t step) const {
  if (step != step_) return;
  const wire::Message message;
  for (const wire::PartialTotals& partial : partials_) {
    *message->mutable_partial_totals() = partial;
    message->mutable_partial_totals()->set_is_repeated(!awaits_totals() ||
                                                       &partial != &partials_.back());
    host_.TellCoordinator(*message);
  }
}

absl::Status Updater::TakeTotals(const wire::Control& message) {
  const wire::Totals& totals = message.totals();
  if (!awaits_totals() || totals.step() != step_ ||
      totals.values_size() != std::ssize(round_.stage().totals)) {
    return wire::Unexpected(message);
  }
  host_.trace.End(kStepTrack);
  totals_.assign(totals.values().begin(), totals.values().end());
  state_ = State::kHasTotals;
  return absl::OkStatus();
}

}  // namespace blockmap::server

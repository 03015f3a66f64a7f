#include "runtime/server/previews.h"

#include <algorithm>
#include <cstring>

#include "absl/algorithm/container.h"
#include "base/status.h"
#include "runtime/job/background.h"
#include "runtime/kernels/weighted_sum.h"

namespace blockmap::server {
namespace {

constexpr int64_t kMaxShortPreviewBytes = int64_t{1} << 20;

}  // namespace

void Previews::Repeat() {
  for (TrainerSlot& slot : trainers_.slots()) {
    if (slot.phase != TrainerSlot::Phase::kClosed) continue;
    const int64_t preview = slot.inbox->preview();
    if (preview == 0 || preview > slot.previewed.preview ||
        slot.inbox->contribution().step != slot.previewed.step) {
      continue;
    }
    if (preview < slot.previewed.preview || slot.previewed.serial != serial_) {
      return host_.node.Fail(RestartIsNeeded(
          absl::StrCat("trainer ", slot.rank, " cannot take step ", slot.previewed.step,
                       " again, since the script has looked at its gradients more than once")));
    }
    Answer(slot);
  }
}

void Previews::StartIfDue() {
  if (is_pending()) return;
  if (may_repeat_) Repeat();
  const int closed = trainers_.Count(TrainerSlot::Phase::kClosed);
  if (closed > 0 && closed + trainers_.finished() < trainers_.size()) {
    if (host_.has_coordinator() && std::exchange(closed_when_announced_, closed) != closed)
      Announce();
    return;
  }
  closed_when_announced_ = 0;
  announced_collectives_.reset();
  if (closed == 0) return;
  askers_.clear();
  // A final preview must have the gradients that the others end up with, so it waits for those who
  // are only looking, and may go on to change theirs.
  for (const auto purpose : {wire::BeginStep::PREVIEW, wire::BeginStep::FINAL_PREVIEW}) {
    for (TrainerSlot& slot : trainers_.slots()) {
      if (slot.is_stepping() && slot.inbox->purpose() == purpose) askers_.push_back(&slot);
    }
    if (!askers_.empty()) break;
  }
  if (askers_.empty()) return;
  ChooseParts();
  for (const TrainerSlot* slot : askers_) memories_.push_back(slot->inbox->memory());
  scheduler_.Submit(*this);
}

void Previews::Announce() {
  const std::optional<int64_t> before = announced_collectives_;
  for (const TrainerSlot& slot : trainers_.slots()) {
    if (slot.phase != TrainerSlot::Phase::kClosed) continue;
    if (const std::optional<int64_t> collectives = slot.inbox->collectives()) {
      announced_collectives_ =
          std::min(*collectives, announced_collectives_.value_or(*collectives));
    }
  }
  if (!announced_collectives_ || announced_collectives_ == before) return;
  const wire::Message message;
  message->mutable_preview_waits()->set_collectives(*announced_collectives_);
  for (TrainerSlot& slot : trainers_.slots()) {
    if (slot.connection == nullptr || !slot.has_joined() || slot.is_stepping() || slot.is_finished)
      continue;
    message->mutable_preview_waits()->set_begun(slot.round);
    slot.connection->Send(*message);
  }
}

void Previews::ChooseParts() {
  facts_.Clear();
  facts_.set_first_asker(-1);
  facts_.set_has_equal_samples(true);
  bool counts_samples = true;
  for (const TrainerSlot* slot : askers_) {
    if (slot->inbox->contribution().samples == 0) continue;
    counts_samples &= slot->inbox->counts_samples();
    if (facts_.askers() == 0) facts_.set_first_asker(slot->rank);
    facts_.set_askers(facts_.askers() + 1);
  }
  parts_.clear();
  double total = 0;
  for (const TrainerSlot& slot : trainers_.slots()) {
    const int64_t samples = slot.is_stepping() ? slot.inbox->contribution().samples : 0;
    if (samples == 0) continue;
    if (!parts_.empty() && samples != parts_.front().inbox->contribution().samples) {
      facts_.set_has_equal_samples(false);
    }
    // One that has not yet said how many samples it has cannot be weighed against the others.
    parts_.push_back({slot.rank, &*slot.inbox, counts_samples ? static_cast<double>(samples) : 1});
    total += parts_.back().weight;
  }
  facts_.set_trainers(static_cast<int>(parts_.size()));
  const bool is_mean = host_.map().loss_reduction == LossReduction::kMean;
  for (Part& part : parts_) part.weight = is_mean ? part.weight / total : 1;
}

bool Previews::is_long() const {
  return host_.shard.arena().bytes * std::ssize(parts_) > kMaxShortPreviewBytes ||
         std::ranges::any_of(host_.blocks(),
                             [](const OwnedBlock& owned) { return owned.variable->push_rows; });
}

void Previews::Run() {
  failure_ = Catching([this]() -> absl::Status {
    results_.resize(host_.blocks().size());
    for (int block = 0; block < std::ssize(results_); ++block) RETURN_IF_ERROR(Combine(block));
    return absl::OkStatus();
  });
}

absl::Status Previews::Combine(int block) {
  const OwnedBlock& owned = host_.blocks()[block];
  sources_.clear();
  for (const Part& part : parts_) {
    const std::optional<kernels::Source> source = part.inbox->GradientOf(block);
    if (!source) continue;
    part.inbox->WidenRows(block);
    sources_.emplace_back(*source).weight = part.weight;
    const std::span<const int64_t> rows(source->rows, source->row_count);
    if (absl::Status fault = CheckRows(rows, owned); !fault.ok()) {
      rank_at_fault_ = part.rank;
      return fault;
    }
  }
  results_[block].is_present = !sources_.empty();
  if (sources_.empty()) return absl::OkStatus();
  if (!owned.variable->push_rows) return CombineDense(owned);
  CombineRows(owned, results_[block]);
  return absl::OkStatus();
}

// An answer that may have to be repeated is kept here, where no process that is left out can write.
bool Previews::SharesAnswers(const TrainerMemory& memory) const {
  return memory.is_shared() && !host_.is_resilient;
}

absl::Status Previews::CombineDense(const OwnedBlock& owned) {
  destinations_.clear();
  for (const std::shared_ptr<TrainerMemory>& memory : memories_) {
    if (SharesAnswers(*memory)) destinations_.push_back(memory->AnswerFor(owned));
  }
  if (destinations_.size() < memories_.size()) {
    if (dense_.data() == nullptr) {
      ASSIGN_OR_RETURN(dense_, Mapping::Private(host_.shard.arena().bytes));
    }
    destinations_.push_back(dense_.data() + owned.arena_offset);
  }
  kernels::WeightedSum(sources_, owned.block->size_elements, owned.element_bytes, destinations_,
                       host_.shard.device().pool());
  return absl::OkStatus();
}

void Previews::CombineRows(const OwnedBlock& owned, Result& result) {
  std::erase_if(sources_, [](const kernels::Source& source) { return source.row_count == 0; });
  touched_rows_.clear();
  if (!sources_.empty()) row_union_.Find(sources_, host_.shard.device().pool(), touched_rows_);
  result.row_count = std::ssize(touched_rows_);
  const wire::Bytes ids = std::as_bytes(std::span(touched_rows_));
  const std::span<std::byte> payload =
      wire::Reuse(result.rows, ids.size() + result.row_count * owned.row_bytes()).bytes;
  absl::c_copy(ids, payload.begin());
  kernels::WeightedSumOfRows(sources_, touched_rows_, owned.row_elements, owned.element_bytes,
                             payload.subspan(ids.size()).data());
}

void Previews::OnFinish() {
  memories_.clear();
  if (rank_at_fault_) return host_.Blame(*rank_at_fault_, failure_);
  if (!failure_.ok()) return host_.Fail(failure_);
  if (host_.node.outcome()) return;
  ++serial_;
  for (TrainerSlot* slot : askers_) {
    slot->previewed = {slot->inbox->contribution().step, slot->inbox->preview(), serial_};
    if (slot->connection != nullptr) Answer(*slot);
  }
}

void Previews::Answer(TrainerSlot& slot) {
  for (int block = 0; block < std::ssize(results_); ++block) SendBlock(slot, block);
  const wire::Message message;
  *message->mutable_previewed() = facts_;
  slot.connection->Send(*message, slot.open_request);
  slot.free_since = host_.node.now();
  trainers_.SetPhase(slot, TrainerSlot::Phase::kIdle);
}

void Previews::SendBlock(TrainerSlot& slot, int block) const {
  const OwnedBlock& owned = host_.blocks()[block];
  const Result& result = results_[block];
  if (!result.is_present || !host_.IsPrimaryOf(owned)) return;
  wire::Header header = {.kind = wire::Kind::kCombined,
                         .epoch = host_.roster.epoch,
                         .request = slot.open_request,
                         .block = owned.block->id,
                         .size = owned.block->size_elements};
  wire::Payload payload;
  if (owned.variable->push_rows) {
    header.size = result.row_count;
    payload = wire::PayloadOf(result.rows);
  } else if (SharesAnswers(*slot.inbox->memory())) {
    header.encoding = wire::Encoding::kShared;
    slot.uncounted.bytes_out += owned.bytes();
  } else {
    payload.bytes = dense_.bytes().subspan(owned.arena_offset, owned.bytes());
  }
  slot.connection->Queue(header, std::move(payload));
}

}  // namespace blockmap::server

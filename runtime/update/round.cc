#include "runtime/update/round.h"

#include <algorithm>
#include <cmath>

#include "absl/algorithm/container.h"
#include "base/status.h"
#include "base/text.h"

namespace blockmap::update {
namespace {

using kernels::Domain;

template <typename T>
bool AllFinite(const void* values, int64_t count) {
  return std::ranges::all_of(std::span(static_cast<const T*>(values), count),
                             [](T value) { return std::isfinite(value); });
}

bool IsAbsent(const Contribution& part, int block) {
  return !part.is_absent.empty() && part.is_absent[block];
}

}  // namespace

Round::Round(const Shard& shard, int64_t slice_elements)
    : shard_(shard),
      slice_elements_(slice_elements),
      progress_(shard.arena().blocks.size()),
      sums_(shard.compiled().sum_count) {}

void Round::Begin(std::span<const Contribution* const> parts) {
  parts_.assign(parts.begin(), parts.end());
  double samples = 0;
  for (const Contribution* part : parts) samples += static_cast<double>(part->samples);
  const bool is_mean = shard_.map().loss_reduction == LossReduction::kMean;
  weights_.clear();
  for (const Contribution* part : parts) {
    weights_.push_back(is_mean ? static_cast<double>(part->samples) / samples : 1);
  }
  const auto sets_rate = [](const Contribution* part) { return !std::isnan(part->rate); };
  if (const auto setter = std::ranges::find_if(parts, sets_rate); setter != parts.end()) {
    shard_.SetRate((*setter)->rate);
  }
  for (size_t i = 0; i < parts.front()->scalars.size(); ++i) {
    shard_.SetScalar(i, parts.front()->scalars[i]);
  }
  for (size_t block = 0; block < progress_.size(); ++block) {
    Progress& each = progress_[block];
    each.pass = 0;
    each.has_sources = false;
    each.counts_before.clear();
    for (const Tensor* counter : shard_.compiled().counters[block]) {
      each.counts_before.push_back(counter->scalar());
    }
  }
  state_ = State::kRunning;
  stage_ = 0;
  stage_entered_ = false;
}

const BlockPass* Round::PassOf(int block) const {
  const std::vector<BlockPass>& passes = shard_.compiled().passes[block];
  const size_t next = progress_[block].pass;
  return next < passes.size() && passes[next].stage == stage_ ? &passes[next] : nullptr;
}

bool Round::IsInLastPass(int block) const {
  return progress_[block].pass + 1 == shard_.compiled().passes[block].size();
}

void Round::NoteArrival(int block) {
  if (state_ != State::kRunning || !stage_entered_ || PassOf(block) == nullptr) return;
  if (!std::exchange(progress_[block].queued, true)) queue_.push_back(block);
}

bool Round::PartsAreClosed() const { return std::ranges::all_of(parts_, &Contribution::closed); }

bool Round::HasWork() const {
  return state_ == State::kRunning &&
         (!stage_entered_ || !queue_.empty() || (unfinished_blocks_ == 0 && PartsAreClosed()));
}

absl::Status Round::EnterStage() {
  for (const Action& action : stage().actions) {
    if (action.op != nullptr) {
      RETURN_IF_ERROR(action.op());
    } else {
      absl::c_copy(action.formula(), action.constants);
    }
  }
  stage_entered_ = true;
  for (int block = 0; block < std::ssize(progress_); ++block) NoteArrival(block);
  unfinished_blocks_ = static_cast<int>(queue_.size());
  return absl::OkStatus();
}

void Round::CollectSources(int block, const kernels::Kernel& kernel) {
  Progress& progress = progress_[block];
  progress.has_sources = true;
  progress.sources.clear();
  for (size_t i = 0; i < parts_.size(); ++i) {
    if (IsAbsent(*parts_[i], block)) continue;
    progress.sources.emplace_back(parts_[i]->gradients[block]).weight = weights_[i];
  }
  if (progress.sources.empty()) return;
  if (kernel.domain == Domain::kTouchedRows) {
    row_union_.Find(progress.sources, shard_.device().pool(), progress.touched_rows);
  }
  if (HashedBlock* table = shard_.hashed(block)) {
    failure_.Update(table->Touch(progress.touched_rows, progress.stored_rows));
    failure_.Update(shard_.binding(block)->Refresh(std::ssize(progress.touched_rows)));
  }
}

bool Round::AddTask(int block, int64_t& budget) {
  Progress& progress = progress_[block];
  const kernels::Kernel& kernel = PassOf(block)->kernel;
  const int64_t elements = shard_.arena().blocks[block].block->size_elements;
  int64_t arrived = elements;
  for (const Contribution* part : parts_)
    arrived = std::min(arrived, part->arrived_elements[block]);
  if (arrived == 0) return false;
  if (!progress.has_sources) CollectSources(block, kernel);
  if (progress.sources.empty()) {
    ++progress.pass;
    --unfinished_blocks_;
    return false;
  }
  const int64_t positions = kernel.domain == Domain::kTouchedRows
                                ? std::ssize(progress.touched_rows) * kernel.row_elements
                                : elements;
  const bool is_hashed = shard_.hashed(block) != nullptr;
  if (is_hashed) arrived = positions;
  const int64_t wanted = progress.position + std::max<int64_t>(budget, kernels::kPieceElements);
  int64_t end = std::min({positions, arrived, wanted});
  if (end < positions) {
    end = kernels::CutBefore(end, kernel.row_elements);
    if (end <= progress.position) return false;
  }
  if (kernel.domain != Domain::kTouchedRows) {
    shard_.changed_rows(block).NoteAll();
  } else if (end > progress.position) {
    // Only this slice's, since a pserver that copies the block may read it between two slices.
    const auto rows = progress.touched_rows.begin();
    shard_.changed_rows(block).Note({rows + progress.position / kernel.row_elements,
                                     rows + (end - 1) / kernel.row_elements + 1});
  }
  const bool publishes = IsInLastPass(block) && !shard_.arena().blocks[block].variable->pull_rows;
  tasks_.push_back({&kernel, progress.sources.data(), static_cast<int>(progress.sources.size()),
                    progress.touched_rows.data(), progress.position, end,
                    publishes ? shard_.values(block).data() : nullptr,
                    is_hashed ? progress.stored_rows.data() : nullptr});
  slices_.push_back({block, end == positions});
  budget -= end - progress.position;
  progress.position = end;
  if (end == positions || wanted >= arrived) return false;
  budget = 0;
  return true;
}

absl::Status Round::Work(OnFinal on_final) {
  if (!stage_entered_) RETURN_IF_ERROR(EnterStage());
  tasks_.clear();
  slices_.clear();
  int64_t budget = slice_elements_;
  auto next = queue_.begin();
  while (next != queue_.end() && budget > 0 && !AddTask(*next, budget)) {
    progress_[*next++].queued = false;
  }
  queue_.erase(queue_.begin(), next);
  RETURN_IF_ERROR(failure_);
  const std::optional<kernels::Fault> fault = shard_.device().Run(tasks_, sums_);
  RETURN_IF_ERROR(shard_.CheckDevice());
  if (fault) {
    const int block = slices_[fault->task].block;
    return fault->operand == kernels::kFaultyGradient ? NonFiniteGradientError(block)
                                                      : NonFiniteUpdateError(block, fault->operand);
  }
  for (size_t i = 0; i < slices_.size(); ++i) {
    const int block = slices_[i].block;
    Progress& progress = progress_[block];
    if (IsInLastPass(block)) {
      if (tasks_[i].kernel->domain != Domain::kTouchedRows) {
        on_final(block, tasks_[i].begin, tasks_[i].end);
      } else if (slices_[i].ends_pass) {
        on_final(block, 0, shard_.arena().blocks[block].block->size_elements);
      }
    }
    if (!slices_[i].ends_pass) continue;
    ++progress.pass;
    progress.position = 0;
    --unfinished_blocks_;
  }
  if (unfinished_blocks_ == 0 && PartsAreClosed()) EndStage();
  return absl::OkStatus();
}

// Counters advance when a stage begins, before it is known whether a gradient will come.
void Round::RewindSkippedBlocks() {
  for (size_t block = 0; block < progress_.size(); ++block) {
    const Progress& progress = progress_[block];
    for (size_t i = 0; progress.sources.empty() && i < progress.counts_before.size(); ++i) {
      shard_.compiled().counters[block][i]->set_scalar(progress.counts_before[i]);
    }
  }
}

void Round::EndStage() {
  if (stage_ + 1 == std::ssize(shard_.compiled().stages)) {
    RewindSkippedBlocks();
    for (HashedBlock* table : shard_.hashed_blocks()) table->EndStep();
    state_ = State::kIdle;
  } else if (stage().participants > 0) {
    state_ = State::kNeedsTotals;
  } else {
    own_totals_.clear();
    for (const Total& total : stage().totals) {
      kernels::ExactSum whole;
      for (const Total::Part& part : total.parts) whole.Merge(sum(part));
      own_totals_.push_back(whole.Value());
    }
    GiveTotals(own_totals_);
  }
}

void Round::GiveTotals(std::span<const double> values) {
  for (size_t i = 0; i < values.size(); ++i) {
    const Total& total = stage().totals[i];
    total.value->set_scalar(values[i]);
    for (const Total::Part& part : total.parts) sums_[part.sum] = {};
  }
  ++stage_;
  stage_entered_ = false;
  state_ = State::kRunning;
}

absl::Status Round::NonFiniteGradientError(int block) const {
  const OwnedBlock& owned = shard_.arena().blocks[block];
  const std::string name = Quote(owned.variable->name);
  for (const Contribution* part : parts_) {
    if (IsAbsent(*part, block)) continue;
    const kernels::Source& source = part->gradients[block];
    const int64_t count = owned.variable->push_rows ? source.row_count * owned.row_elements
                                                    : part->arrived_elements[block];
    if (!(owned.element_bytes == 8 ? AllFinite<double> : AllFinite<float>)(source.values, count)) {
      return absl::AbortedError(absl::StrCat("the gradient of ", name, " from trainer ", part->rank,
                                             " is NaN or infinite in step ", part->step));
    }
  }
  return absl::AbortedError(absl::StrCat("the trainers' gradients of ", name,
                                         " add up to infinity in step ", parts_.front()->step));
}

absl::Status Round::NonFiniteUpdateError(int block, int operand) const {
  const std::string& parameter = shard_.arena().blocks[block].variable->name;
  const std::string& name = PassOf(block)->names[operand];
  const Contribution& first = *parts_.front();
  return absl::AbortedError(absl::StrCat(
      "the update made ", Quote(name),
      name == parameter ? "" : absl::StrCat(", the optimizer's state of ", Quote(parameter), ","),
      " NaN or infinite in step ", first.step,
      shard_.map().mode == Mode::kAsync ? absl::StrCat(" of trainer ", first.rank) : "",
      "; lower the learning rate, or clip the gradients"));
}

}  // namespace blockmap::update

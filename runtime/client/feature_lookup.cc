#include "runtime/client/feature_lookup.h"

#include <algorithm>
#include <numeric>

#include "base/status.h"

namespace blockmap::client {
namespace {

using kernels::kNoSlot;

// Features lie side by side in the output, so a run of its rows is finished while it is in cache.
constexpr int64_t kBagsAtATime = 128;

absl::Status CheckBags(const Feature& feature) {
  const std::span<const int64_t> bounds = feature.bounds;
  const auto count = std::ssize(feature.ids);
  if (bounds.empty()) {
    if (feature.bag_size > 0 && count % feature.bag_size == 0) return absl::OkStatus();
    return BadInput(count, " ids make no bags of ", feature.bag_size);
  }
  if (bounds.front() == 0 && bounds.back() == count && std::ranges::is_sorted(bounds)) {
    return absl::OkStatus();
  }
  return BadInput("offsets must rise from 0, and their bags must hold all ", count, " ids");
}

}  // namespace

std::span<const uint32_t> FeatureLookup::Entry::slots() const {
  return slots_without_padding.empty() ? all_slots : std::span(slots_without_padding);
}

kernels::Bags FeatureLookup::Entry::bags() const {
  return {pooling.value_or(kernels::Pooling::kSum),
          slots(),
          bounds,
          bag_size,
          batch->row_bytes(),
          batch->is_double()};
}

absl::StatusOr<FeatureLookup> FeatureLookup::Of(std::span<const Feature> features) {
  FeatureLookup lookup;
  lookup.entries_.resize(features.size());
  for (size_t index = 0; index < features.size(); ++index) {
    const Feature& feature = features[index];
    if (!feature.pooling) continue;
    RETURN_IF_ERROR(CheckBags(feature));
    lookup.entries_[index] = {
        feature.pooling, {feature.bounds.begin(), feature.bounds.end()}, feature.bag_size};
  }
  return lookup;
}

void FeatureLookup::Bind(size_t index, const Feature& feature, std::shared_ptr<RowBatch> batch,
                         size_t list) {
  Entry& entry = entries_[index];
  entry.all_slots = batch->ids().SlotsOf(list);
  ++batch->readers;
  entry.batch = std::move(batch);
  if (!feature.pooling || !feature.padding) return;
  const auto first = std::ranges::find(feature.ids, *feature.padding);
  if (first == feature.ids.end()) return;
  entry.slots_without_padding.resize(feature.ids.size());
  std::ranges::replace_copy(entry.all_slots, entry.slots_without_padding.begin(),
                            entry.all_slots[first - feature.ids.begin()], kNoSlot);
}

template <typename Byte>
absl::Status FeatureLookup::CheckFits(const FeatureMatrix<Byte>& matrix) const {
  if (matrix.feature >= entries_.size()) return BadInput("there is no feature ", matrix.feature);
  const kernels::Bags bags = entries_[matrix.feature].bags();
  const bool is_packed = matrix.rows < 2 || matrix.columns.stride_bytes == bags.row_bytes;
  if (matrix.rows == bags.count() && matrix.row_bytes == bags.row_bytes &&
      (is_packed || entries_[matrix.feature].pooling)) {
    return absl::OkStatus();
  }
  return BadInput("feature ", matrix.feature, " has ", bags.count(), " rows of ", bags.row_bytes,
                  " bytes, not ", matrix.rows, " of ", matrix.row_bytes);
}

absl::Status FeatureLookup::Read(std::span<const FeatureMatrix<std::byte>> outputs) {
  if (has_been_read_) return BadInput("the rows of this lookup have been read already");
  int64_t most_bags = 0;
  for (const FeatureMatrix<std::byte>& out : outputs) {
    RETURN_IF_ERROR(CheckFits(out));
    const Entry& entry = entries_[out.feature];
    if (!entry.pooling) entry.batch->Scatter(entry.all_slots, out.columns.first);
    most_bags = std::max(most_bags, entry.pooling ? out.rows : 0);
  }
  for (int64_t begin = 0; begin < most_bags; begin += kBagsAtATime) {
    for (const FeatureMatrix<std::byte>& out : outputs) {
      const Entry& entry = entries_[out.feature];
      if (!entry.pooling) continue;
      kernels::PoolBags(entry.bags(), entry.batch->rows(), begin,
                        std::min(begin + kBagsAtATime, out.rows), out.columns);
    }
  }
  has_been_read_ = true;
  for (const Entry& entry : entries_) --entry.batch->readers;
  return absl::OkStatus();
}

absl::StatusOr<RowGradient> FeatureLookup::GradientOf(
    std::span<const FeatureMatrix<const std::byte>> gradients, bool merges) const {
  if (gradients.empty()) return RowGradient();
  for (const auto& each : gradients) {
    RETURN_IF_ERROR(CheckFits(each));
    const Entry& entry = entries_[each.feature];
    if (!entry.pooling || entry.batch != entries_[gradients.front().feature].batch) {
      return BadInput("a gradient is of pooled features of one table");
    }
  }
  const RowBatch& batch = *entries_[gradients.front().feature].batch;
  std::vector<int64_t> distinct(batch.ids().distinct_count());
  batch.ids().WriteDistinct(distinct.data());
  size_t counted = 0;
  for (const auto& each : gradients) {
    const Entry& entry = entries_[each.feature];
    counted += entry.slots_without_padding.empty() ? entry.all_slots.size() : 0;
  }

  // The batch may have ids that get no gradient: padding, and those of other features.
  RowGradient result;
  const bool keeps_slots = merges && counted == batch.ids().slots().size();
  std::vector<uint32_t> row_of_slot;
  if (keeps_slots) {
    result.ids.swap(distinct);
  } else if (merges) {
    row_of_slot.assign(distinct.size(), kNoSlot);
    for (const auto& each : gradients) {
      for (const uint32_t slot : entries_[each.feature].slots()) {
        if (slot != kNoSlot) row_of_slot[slot] = 0;
      }
    }
    for (size_t slot = 0; slot < distinct.size(); ++slot) {
      if (row_of_slot[slot] == kNoSlot) continue;
      row_of_slot[slot] = static_cast<uint32_t>(result.ids.size());
      result.ids.push_back(distinct[slot]);
    }
  }
  std::vector<uint32_t> rows;
  for (const auto& each : gradients) {
    kernels::Bags bags = entries_[each.feature].bags();
    if (!keeps_slots) {
      rows.assign(bags.slots.begin(), bags.slots.end());
      for (uint32_t& row : rows) {
        if (row == kNoSlot) continue;
        if (!merges) result.ids.push_back(distinct[row]);
        row = merges ? row_of_slot[row] : static_cast<uint32_t>(result.ids.size() - 1);
      }
      bags.slots = rows;
    }
    result.values.resize(result.ids.size() * batch.row_bytes());
    kernels::AddGradientsOfBags(bags, each.columns, result.values.data());
  }
  return result;
}

}  // namespace blockmap::client

#include "runtime/reading/variable.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <mutex>
#include <numeric>

#include "base/status.h"
#include "base/text.h"
#include "runtime/kernels/rows.h"
#include "runtime/reading/fork_guard.h"
#include "runtime/tensors/half.h"

namespace blockmap::reading {
namespace {

constexpr size_t kBatchIds = 256;

template <typename Visit>
void ForEachBatch(std::span<const int64_t> ids, const Visit& visit) {
  for (size_t first = 0; first < ids.size(); first += kBatchIds) {
    visit(first, ids.subspan(first, std::min(kBatchIds, ids.size() - first)));
  }
}

int64_t WidthOf(const Variable::Description& description) {
  const Shape& shape = description.shape;
  if (description.is_hashed || shape.empty()) return ElementCount(shape).value_or(0);
  return ElementCount(Shape(shape.begin() + 1, shape.end())).value_or(0);
}

}  // namespace

// Where the rows of some ids are. It holds for as long as the lock does.
struct Variable::Batch {
  bool has_row(size_t i) const {
    return in_layer[i] == nullptr ? in_array[i] >= 0 : in_layer[i] != RowLayer::kRemoved;
  }

  std::array<int64_t, kBatchIds> codes;
  std::array<const std::byte*, kBatchIds> in_layer;
  std::array<int64_t, kBatchIds> in_array;
};

Variable::Variable(std::string name, Description description, RowArray rows)
    : name_(std::move(name)),
      description_(std::move(description)),
      width_(WidthOf(description_)),
      rows_(rows.size()),
      base_(std::make_shared<Base>(std::move(rows), row_bytes())) {}

Variable Variable::Next(Description description) const {
  Variable next = *this;
  next.description_ = std::move(description);
  next.has_own_layer_ = false;
  const ForkGuard guard;
  const std::shared_lock lock(base_->mutex);
  std::erase_if(next.layers_, [](const auto& layer) { return layer->empty(); });
  return next;
}

absl::Status Variable::CheckIds(std::span<const int64_t> ids) const {
  const RowArray& array = base_->array;
  const auto is_outside = [&](int64_t id) {
    return id < array.first_row() || id - array.first_row() >= array.size();
  };
  const auto bad = description_.is_hashed ? ids.end() : std::ranges::find_if(ids, is_outside);
  if (bad == ids.end()) return absl::OkStatus();
  return BadInput("id ", *bad, " is not one of the ", Counted(array.size(), "row"), " of ",
                  Quote(name_));
}

void Variable::Find(std::span<const int64_t> ids, Batch& batch) const {
  const RowArray& array = base_->array;
  std::ranges::transform(ids, batch.codes.begin(), [](int64_t id) { return CodeOfKey(id); });
  std::fill_n(batch.in_layer.begin(), ids.size(), nullptr);
  if (description_.is_hashed) {
    array.FindKeys(ids, batch.codes.data(), batch.in_array.data());
  } else {
    for (size_t i = 0; i < ids.size(); ++i) {
      __builtin_prefetch(array.Row(batch.in_array[i] = ids[i] - array.first_row()));
    }
  }
  const auto search = [&](const RowLayer& layer) {
    if (layer.empty()) return;
    for (size_t i = 0; i < ids.size(); ++i) layer.Prefetch(batch.codes[i]);
    for (size_t i = 0; i < ids.size(); ++i) {
      if (batch.in_layer[i] != nullptr) continue;
      if ((batch.in_layer[i] = layer.Find(batch.codes[i])) != nullptr)
        __builtin_prefetch(batch.in_layer[i]);
    }
  };
  std::for_each(layers_.rbegin(), layers_.rend(), [&](const auto& layer) { search(*layer); });
  search(base_->folded);
}

// Returns how many of the ids have no row.
absl::StatusOr<int64_t> Variable::Gather(std::span<const int64_t> ids, std::byte* out) const {
  RETURN_IF_ERROR(CheckIds(ids));
  const RowArray& array = base_->array;
  const std::optional<KeyInitializer>& unseen = description_.unseen_keys;
  const ForkGuard guard;
  int64_t misses = 0;
  Batch batch;
  ForEachBatch(ids, [&](size_t first, std::span<const int64_t> some) {
    const std::shared_lock lock(base_->mutex);
    Find(some, batch);
    kernels::WithRowBytes(row_bytes(), [&](auto bytes) {
      for (size_t i = 0; i < some.size(); ++i) {
        std::byte* const row = out + (first + i) * bytes;
        if (!batch.has_row(i)) {
          ++misses;
          if (unseen)
            unseen->Write(some[i], width_, description_.dtype == proto::VarType::FP64, row);
        } else if (batch.in_layer[i] != nullptr) {
          std::memcpy(row, batch.in_layer[i], bytes);
        } else if (array.is_coded()) {
          array.Read(batch.in_array[i], row);
        } else {
          std::memcpy(row, array.Row(batch.in_array[i]), bytes);
        }
      }
    });
  });
  if (misses == 0 || unseen) return misses;
  return BadInput("a key has no row in ", Quote(name_),
                  ", and its checkpoint is of format version 1, which does not say what such a key "
                  "reads as; resume its job, and let that save a step");
}

absl::Status Variable::Lookup(std::span<const int64_t> ids, std::byte* out, bool is_exact) const {
  ASSIGN_OR_RETURN(const int64_t misses, Gather(ids, out));
  if (is_exact) return absl::OkStatus();
  base_->counters.lookups += std::ssize(ids);
  base_->counters.hits += std::ssize(ids) - misses;
  const std::optional<HalfType> transit = HalfTypeNamed(description_.transit_dtype);
  if (!transit || description_.dtype != proto::VarType::FP32) return absl::OkStatus();
  std::vector<std::byte> halves(ids.size() * row_bytes() / 2);
  Narrow(*transit, std::span(out, 2 * halves.size()), halves.data());
  Widen(*transit, halves, out);
  return absl::OkStatus();
}

// From the ids of a RowSet to those of a lookup.
std::vector<int64_t> Variable::KeysOf(std::vector<int64_t> ids) const {
  if (description_.is_hashed) std::ranges::transform(ids, ids.begin(), KeyOfCode);
  return ids;
}

std::vector<int64_t> Variable::CodesIn(int64_t shard) const {
  std::vector<int64_t> codes;
  const ForkGuard guard;
  const std::shared_lock lock(base_->mutex);
  base_->array.AddCodes(shard, codes);
  const auto add = [&](const RowLayer& layer) {
    for (const int64_t code : layer.CodesIn(shard)) codes.push_back(code);
  };
  add(base_->folded);
  for (const auto& layer : layers_) add(*layer);
  std::ranges::sort(codes);
  codes.erase(std::unique(codes.begin(), codes.end()), codes.end());
  std::vector<int64_t> present;
  Batch batch;
  ForEachBatch(KeysOf(codes), [&](size_t /*first*/, std::span<const int64_t> some) {
    Find(some, batch);
    for (size_t i = 0; i < some.size(); ++i) {
      if (batch.has_row(i)) present.push_back(batch.codes[i]);
    }
  });
  return present;
}

absl::StatusOr<checkpoint::RowSet> Variable::Read(int64_t first, int64_t end) const {
  checkpoint::RowSet rows = {description_.is_hashed ? CodesIn(first)
                                                    : std::vector<int64_t>(end - first)};
  if (!description_.is_hashed) std::iota(rows.ids.begin(), rows.ids.end(), first);
  std::byte* const out = rows.columns.emplace_back(rows.ids.size() * row_bytes()).data();
  RETURN_IF_ERROR(Gather(KeysOf(rows.ids), out).status());
  return rows;
}

void Variable::Load(const checkpoint::RowSet& rows) {
  if (rows.ids.empty()) return;
  const std::vector<std::byte>& values = rows.columns.front();
  if (!description_.is_hashed) {
    std::ranges::copy(values,
                      base_->array.WritableRow(rows.ids.front() - base_->array.first_row()));
    return;
  }
  base_->folded.Reserve(ShardOfCode(rows.ids.front()), std::ssize(rows.ids));
  for (size_t i = 0; i < rows.ids.size(); ++i)
    base_->folded.Set(rows.ids[i], &values[i * row_bytes()]);
  rows_ += std::ssize(rows.ids);
}

int64_t Variable::CountPresent(std::span<const int64_t> ids) const {
  const ForkGuard guard;
  int64_t count = 0;
  Batch batch;
  ForEachBatch(ids, [&](size_t /*first*/, std::span<const int64_t> some) {
    const std::shared_lock lock(base_->mutex);
    Find(some, batch);
    for (size_t i = 0; i < some.size(); ++i) count += batch.has_row(i) ? 1 : 0;
  });
  return count;
}

absl::Status Variable::Change(const checkpoint::RowSet& rows) {
  if (rows.ids.empty() && rows.removed.empty()) return absl::OkStatus();
  RETURN_IF_ERROR(CheckIds(rows.ids));
  if (description_.is_hashed) {
    rows_ +=
        std::ssize(rows.ids) - CountPresent(KeysOf(rows.ids)) - CountPresent(KeysOf(rows.removed));
  }
  if (!std::exchange(has_own_layer_, true))
    layers_.push_back(std::make_shared<RowLayer>(row_bytes()));
  RowLayer& layer = *layers_.back();
  for (const int64_t code : rows.removed) layer.Set(code, RowLayer::kRemoved);
  for (size_t i = 0; i < rows.ids.size(); ++i) {
    layer.Set(description_.is_hashed ? rows.ids[i] : CodeOfKey(rows.ids[i]),
              &rows.columns.front()[i * row_bytes()]);
  }
  return absl::OkStatus();
}

// No lookup can tell, since each step that is read has this layer next above the base.
void Variable::FoldShard(RowLayer& layer, int64_t shard) const {
  const RowArray& array = base_->array;
  const std::lock_guard lock(base_->mutex);
  for (const int64_t code : layer.CodesIn(shard)) {
    const std::byte* const row = layer.Find(code);
    const int64_t key = KeyOfCode(code);
    int64_t index = -1;
    if (row == RowLayer::kRemoved) array.FindKeys({&key, 1}, &code, &index);
    if (row == RowLayer::kRemoved && index < 0) {
      base_->folded.Erase(code);
    } else if (!description_.is_hashed && array.WritableRow(0) != nullptr) {
      std::copy_n(row, row_bytes(), array.WritableRow(key - array.first_row()));
    } else {
      base_->folded.Set(code, row);
    }
  }
  layer.Clear(shard);
}

void Variable::Fold(std::span<const Variable* const> live) const {
  for (const std::shared_ptr<RowLayer>& layer : layers_) {
    if (layer->empty()) continue;
    const auto lacks_it = [&](const Variable* other) {
      return other->base_ == base_ &&
             std::ranges::find(other->layers_, layer) == other->layers_.end();
    };
    if (std::ranges::any_of(live, lacks_it)) return;
    for (int64_t shard = 0; shard < Hashing::kShards; ++shard) FoldShard(*layer, shard);
  }
}

}  // namespace blockmap::reading

#include "runtime/checkpoint/table_export.h"

#include <algorithm>
#include <cstring>

#include "absl/algorithm/container.h"
#include "base/status.h"
#include "plan/keys.h"

namespace blockmap::checkpoint {
namespace {

// A code and a row for each key that has a row.
std::vector<std::pair<int64_t, int64_t>> InOrder(const KeyShard& shard) {
  std::vector<std::pair<int64_t, int64_t>> rows(shard.counts().rows);
  for (int64_t row = 0; row < std::ssize(rows); ++row)
    rows[row] = {CodeOfKey(shard.keys()[row]), row};
  std::ranges::sort(rows);
  return rows;
}

void AppendKey(int64_t code, std::vector<std::byte>& tensor) {
  const int64_t key = KeyOfCode(code);
  absl::c_copy(std::as_bytes(std::span(&key, 1)), std::back_inserter(tensor));
}

}  // namespace

TableExport::TableExport(const std::string& name, bool with_state, const Source& source,
                         const std::optional<Source>& since)
    : table_(source.manifest->tables.at(name)),
      columns_(with_state ? table_.columns.size() : 1),
      source_(source),
      since_(since),
      reader_(source.checkpoint, *source.manifest, table_) {
  if (!since) return;
  earlier_reader_.emplace(since->checkpoint, *since->manifest, since->manifest->tables.at(name));
}

int64_t TableExport::ColumnBytes(size_t column) const {
  return table_.columns[column].width * DataTypeBytes(table_.dtype);
}

bool TableExport::AreEqual(const KeyShard& now, int64_t row, const KeyShard& earlier,
                           int64_t earlier_row) const {
  int64_t before = 0;
  for (size_t column = 0; column < columns_; before += ColumnBytes(column++)) {
    const int64_t bytes = ColumnBytes(column);
    if (std::memcmp(now.Column(before) + row * bytes, earlier.Column(before) + earlier_row * bytes,
                    bytes) != 0) {
      return false;
    }
  }
  return true;
}

// The tensors are the keys, the columns, and the evicted keys.
absl::Status TableExport::Select(int64_t shard) {
  if (std::exchange(selected_shard_, shard) == shard) return absl::OkStatus();
  selected_.assign(columns_ + 2, {});
  const absl::StatusOr<KeyShard> now = reader_.Read(shard);
  RETURN_IF_ERROR(NamingCheckpoint(source_.checkpoint, now.status()));
  const absl::StatusOr<KeyShard> earlier =
      since_ ? earlier_reader_->Read(shard) : KeyShard(nullptr, {});
  if (!earlier.ok()) return NamingCheckpoint(since_->checkpoint, earlier.status());
  const std::vector<std::pair<int64_t, int64_t>> old_rows = InOrder(*earlier);
  auto old = old_rows.begin();
  for (const auto& [code, row] : InOrder(*now)) {
    for (; old != old_rows.end() && old->first < code; ++old)
      AppendKey(old->first, selected_.back());
    if (old != old_rows.end() && old->first == code &&
        AreEqual(*now, row, *earlier, old++->second)) {
      continue;
    }
    AppendKey(code, selected_.front());
    int64_t before = 0;
    for (size_t column = 0; column < columns_; before += ColumnBytes(column++)) {
      const std::byte* const start = now->Column(before) + row * ColumnBytes(column);
      std::vector<std::byte>& tensor = selected_[1 + column];
      tensor.insert(tensor.end(), start, start + ColumnBytes(column));
    }
  }
  for (; old != old_rows.end(); ++old) AppendKey(old->first, selected_.back());
  return absl::OkStatus();
}

absl::StatusOr<std::vector<TensorHeading>> TableExport::Headings() {
  written_before_ = evicted_before_ = {0};
  for (int64_t shard = 0; shard < Hashing::kShards; ++shard) {
    const absl::StatusOr<KeyCounts> counts = reader_.Count(shard);
    RETURN_IF_ERROR(NamingCheckpoint(source_.checkpoint, counts.status()));
    int64_t written = counts->rows;
    int64_t evicted = 0;
    if (since_) {
      RETURN_IF_ERROR(Select(shard));
      written = std::ssize(selected_.front()) / 8;
      evicted = std::ssize(selected_.back()) / 8;
    }
    written_before_.push_back(written_before_.back() + written);
    evicted_before_.push_back(evicted_before_.back() + evicted);
  }
  const std::string& name = table_.columns.front().name;
  const int64_t rows = written_before_.back();
  std::vector<TensorHeading> headings = {{name + kKeysSuffix, proto::VarType::INT64, {rows}}};
  for (const SavedColumn& column : std::span(table_.columns).first(columns_)) {
    headings.push_back({column.name, table_.dtype, {rows, column.width}});
  }
  if (since_) {
    headings.push_back({name + kEvictedSuffix, proto::VarType::INT64, {evicted_before_.back()}});
  }
  return headings;
}

absl::Status TableExport::Fill(size_t tensor, int64_t offset_bytes, std::span<std::byte> out) {
  const std::vector<int64_t>& before = tensor > columns_ ? evicted_before_ : written_before_;
  const int64_t unit = tensor == 0 || tensor > columns_ ? 8 : ColumnBytes(tensor - 1);
  while (!out.empty()) {
    const int64_t shard =
        std::ranges::upper_bound(before, offset_bytes / unit) - before.begin() - 1;
    RETURN_IF_ERROR(Select(shard));
    const auto rest = std::span(selected_[tensor]).subspan(offset_bytes - before[shard] * unit);
    const int64_t bytes = std::min(std::ssize(rest), std::ssize(out));
    std::copy_n(rest.data(), bytes, out.data());
    offset_bytes += bytes;
    out = out.subspan(bytes);
  }
  return absl::OkStatus();
}

}  // namespace blockmap::checkpoint

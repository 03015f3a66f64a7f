#include "runtime/checkpoint/row_reader.h"

#include <algorithm>
#include <numeric>

#include "base/status.h"
#include "base/text.h"
#include "runtime/checkpoint/folder.h"

namespace blockmap::checkpoint {
namespace {

std::span<const std::byte> RowOf(const RowSet& rows, size_t column, size_t index) {
  const size_t bytes = rows.columns[column].size() / rows.ids.size();
  return std::span(rows.columns[column]).subspan(index * bytes, bytes);
}

void Append(std::span<const std::byte> row, std::vector<std::byte>& column) {
  column.insert(column.end(), row.begin(), row.end());
}

// Up to there, the elements from `offset` on have the same changes.
int64_t NextBoundary(std::span<const Change> changes, int64_t offset, int64_t end) {
  for (const Change& change : changes) {
    for (const int64_t boundary : {change.piece.offset_elements, change.piece.end()}) {
      if (boundary > offset) end = std::min(end, boundary);
    }
  }
  return end;
}

}  // namespace

absl::StatusOr<Source> Source::Open(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const std::filesystem::path located, Locate(path));
  absl::StatusOr<Manifest> manifest = ReadManifest(located);
  RETURN_IF_ERROR(NamingCheckpoint(located, manifest.status()));
  return Source{located, *std::move(manifest)};
}

RowReader::RowReader(const Source& source, const std::string& name, bool with_state)
    : source_(source), reader_(source.path, source.manifest) {
  if (const auto table = source.manifest.tables.find(name); table != source.manifest.tables.end()) {
    table_ = &table->second;
    columns_ = table_->columns;
    if (!with_state) columns_.resize(1);
    table_reader_.emplace(source.path, source.manifest, *table_);
  } else {
    tensor_ = &source.manifest.tensors.at(name);
    columns_ = {{name, tensor_->row_elements()}};
  }
}

int64_t RowReader::stride() const {
  return is_hashed() ? 1 : std::max<int64_t>(kChunkBytes / (tensor_->bytes() / size()), 1);
}

absl::StatusOr<RowSet> RowReader::ReadBounded(int64_t first, int64_t end) {
  RowSet rows = {std::vector<int64_t>(end - first)};
  std::iota(rows.ids.begin(), rows.ids.end(), first);
  rows.columns.emplace_back((end - first) * (tensor_->bytes() / size()));
  RETURN_IF_ERROR(reader_.Read(*tensor_, first * tensor_->row_elements(), rows.columns.front()));
  return rows;
}

absl::StatusOr<RowSet> RowReader::Read(int64_t first, int64_t end) {
  absl::StatusOr<RowSet> rows =
      is_hashed() ? table_reader_->ReadRows(first, columns_.size()) : ReadBounded(first, end);
  RETURN_IF_ERROR(NamingCheckpoint(source_.path, rows.status()));
  return rows;
}

absl::StatusOr<std::optional<RowSet>> RowReader::ReadBoundedChanges(int64_t first, int64_t end,
                                                                    const std::string& parent) {
  const int64_t width = tensor_->row_elements();
  std::map<int64_t, std::vector<std::byte>> latest;
  const auto keep = [&](int64_t row, std::span<const std::byte> values) {
    latest[row].assign(values.begin(), values.end());
  };
  for (int64_t offset = first * width, next = 0; offset < end * width; offset = next) {
    next = NextBoundary(tensor_->changes, offset, end * width);
    const std::vector<const Change*> changes = ChangesSince(parent, tensor_->changes, offset);
    if (changes.empty()) return std::nullopt;
    for (const Change* change : changes) {
      RETURN_IF_ERROR(reader_.ReadChange(*tensor_, *change, offset / width, next / width, keep));
    }
  }
  RowSet rows = {.columns = {{}}};
  for (const auto& [row, values] : latest) {
    rows.ids.push_back(row);
    Append(values, rows.columns.front());
  }
  return rows;
}

absl::StatusOr<std::optional<RowSet>> RowReader::ReadChanges(int64_t first, int64_t end,
                                                             const std::string& parent) {
  absl::StatusOr<std::optional<RowSet>> rows = std::nullopt;
  if (!is_hashed()) {
    rows = ReadBoundedChanges(first, end, parent);
  } else if (const auto changes = ChangesSince(parent, table_->changes, first); !changes.empty()) {
    rows = table_reader_->ReadChanges(first, changes, columns_.size());
  }
  RETURN_IF_ERROR(NamingCheckpoint(source_.path, rows.status()));
  return rows;
}

RowSet Difference(const RowSet& now, const RowSet& earlier) {
  RowSet differing = {.columns = std::vector<std::vector<std::byte>>(now.columns.size())};
  std::ranges::set_difference(earlier.ids, now.ids, std::back_inserter(differing.removed));
  for (size_t index = 0, old = 0; index < now.ids.size(); ++index) {
    while (old < earlier.ids.size() && earlier.ids[old] < now.ids[index]) ++old;
    bool is_same = old < earlier.ids.size() && earlier.ids[old] == now.ids[index];
    for (size_t column = 0; is_same && column < now.columns.size(); ++column) {
      is_same = AsText(RowOf(now, column, index)) == AsText(RowOf(earlier, column, old));
    }
    if (is_same) continue;
    differing.ids.push_back(now.ids[index]);
    for (size_t column = 0; column < now.columns.size(); ++column) {
      Append(RowOf(now, column, index), differing.columns[column]);
    }
  }
  return differing;
}

}  // namespace blockmap::checkpoint

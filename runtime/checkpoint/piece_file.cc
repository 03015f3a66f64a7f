#include "runtime/checkpoint/piece_file.h"

#include "plan/keys.h"
#include "runtime/checkpoint/chunked_file.h"

namespace blockmap::checkpoint {
namespace {

TensorHeading HeadingOf(const Range& range, int64_t elements) {
  return {absl::StrCat(range.persistable->name, ":", range.offset_elements),
          DataTypeNamed(range.persistable->dtype).value_or(proto::VarType::RAW),
          {elements}};
}

SavedTensor& EntryFor(const Range& range, DataType dtype, Manifest& manifest) {
  const Persistable& whole = *range.persistable;
  return manifest.tensors.try_emplace(whole.name, SavedTensor{whole.kind, dtype, whole.shape})
      .first->second;
}

// `add` writes the values of the heading at an index, which start at a position.
absl::StatusOr<SavedFile> WriteFileOf(
    FileSystem& disk, const std::filesystem::path& path, const std::vector<TensorHeading>& headings,
    absl::FunctionRef<absl::Status(size_t index, int64_t position, ChunkedFile&)> add) {
  ASSIGN_OR_RETURN(const TensorLayout layout, LayOutTensors(headings));
  ASSIGN_OR_RETURN(std::unique_ptr<WritableFile> created, disk.Create(path));
  ChunkedFile file(std::move(created), path.filename());
  RETURN_IF_ERROR(file.Add(std::as_bytes(std::span(layout.header))));
  for (const size_t index : layout.order)
    RETURN_IF_ERROR(add(index, layout.positions[index], file));
  return file.Close();
}

absl::Status AddTable(const TablePart& part, ChunkedFile& file) {
  RETURN_IF_ERROR(file.Add(std::as_bytes(std::span(part.counts))));
  std::vector<int64_t> shard;
  for (size_t i = 0; i < part.counts.size(); ++i) {
    shard.assign(part.BytesOfShard(i) / sizeof(int64_t), 0);
    RETURN_IF_ERROR(part.fill(i, reinterpret_cast<std::byte*>(shard.data())));
    RETURN_IF_ERROR(file.Add(std::as_bytes(std::span(shard))));
  }
  return absl::OkStatus();
}

}  // namespace

int64_t TablePart::Bytes() const {
  int64_t bytes = std::ssize(std::as_bytes(std::span(counts)));
  for (size_t i = 0; i < counts.size(); ++i) bytes += BytesOfShard(i);
  return bytes;
}

absl::StatusOr<Manifest> WritePieces(FileSystem& disk, const std::filesystem::path& path,
                                     std::span<const Range> ranges, TensorSource source,
                                     std::span<const TablePart> tables) {
  std::vector<TensorHeading> headings;
  for (const Range& range : ranges) headings.push_back(HeadingOf(range, range.size_elements));
  for (const TablePart& part : tables) {
    headings.push_back({absl::StrCat(part.table.columns.front().name, ":", part.first_shard),
                        proto::VarType::UINT8,
                        {part.Bytes()}});
  }
  Manifest written;
  const auto add = [&](size_t index, int64_t position, ChunkedFile& file) {
    if (index >= ranges.size()) {
      const TablePart& part = tables[index - ranges.size()];
      SavedTable& table =
          written.tables.try_emplace(part.table.columns.front().name, part.table).first->second;
      (part.is_change ? table.changes.emplace_back().piece : table.pieces.emplace_back()) = {
          0, position, part.first_shard, std::ssize(part.counts)};
      return AddTable(part, file);
    }
    const Range& range = ranges[index];
    EntryFor(range, headings[index].dtype, written)
        .pieces.push_back({0, position, range.offset_elements, range.size_elements});
    const int64_t unit = DataTypeBytes(headings[index].dtype);
    return file.Add(range.size_elements * unit, [&](int64_t done, std::span<std::byte> room) {
      return source(index, done / unit, room);
    });
  };
  ASSIGN_OR_RETURN(written.files.emplace_back(), WriteFileOf(disk, path, headings, add));
  return written;
}

absl::StatusOr<Manifest> WriteChangedRows(FileSystem& disk, const std::filesystem::path& path,
                                          const ChangedRows& rows) {
  const int64_t count = std::ssize(rows.ids);
  // No type is wider than that of the ids, so they come first in the file.
  std::vector<TensorHeading> headings = {{kIdsSuffix, proto::VarType::INT64, {count}}};
  for (size_t i = 0; i < rows.ranges.size(); ++i) {
    TensorHeading& heading = headings.emplace_back(HeadingOf(rows.ranges[i], 0));
    heading.shape = {std::ssize(rows.values[i]) / DataTypeBytes(heading.dtype)};
  }
  Manifest written;
  int64_t ids_position = 0;
  const auto add = [&](size_t index, int64_t position, ChunkedFile& file) {
    if (index == 0) {
      ids_position = position;
      return file.Add(std::as_bytes(std::span(rows.ids)));
    }
    const Range& range = rows.ranges[index - 1];
    EntryFor(range, headings[index].dtype, written)
        .changes.push_back({.piece = {0, position, range.offset_elements, range.size_elements},
                            .rows = count,
                            .ids_position = ids_position});
    return file.Add(rows.values[index - 1]);
  };
  ASSIGN_OR_RETURN(written.files.emplace_back(), WriteFileOf(disk, path, headings, add));
  return written;
}

}  // namespace blockmap::checkpoint

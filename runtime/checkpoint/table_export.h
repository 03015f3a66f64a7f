// A hashed table as the tensors of an export. Its keys are in the order of their codes, which no
// layout changes.
#pragma once

#include <optional>

#include "runtime/checkpoint/table_reader.h"

namespace blockmap::checkpoint {

class TableExport {
 public:
  struct Source {
    std::filesystem::path checkpoint;
    const Manifest* manifest;
  };

  // With `since`, which must have the same table, only what differs from that is exported.
  TableExport(const std::string& name, bool with_state, const Source& source,
              const std::optional<Source>& since);

  // Comes first.
  absl::StatusOr<std::vector<TensorHeading>> Headings();
  // `tensor` is an index into those.
  absl::Status Fill(size_t tensor, int64_t offset_bytes, std::span<std::byte> out);

 private:
  absl::Status Select(int64_t shard);
  bool AreEqual(const KeyShard& now, int64_t row, const KeyShard& earlier,
                int64_t earlier_row) const;
  int64_t ColumnBytes(size_t column) const;

  const SavedTable& table_;
  const size_t columns_;
  const Source source_;
  const std::optional<Source> since_;
  TableReader reader_;
  std::optional<TableReader> earlier_reader_;
  // By shard: how many keys the shards before it give.
  std::vector<int64_t> written_before_;
  std::vector<int64_t> evicted_before_;
  int64_t selected_shard_ = -1;
  std::vector<std::vector<std::byte>> selected_;  // Its part of each tensor.
};

}  // namespace blockmap::checkpoint

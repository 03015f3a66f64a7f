// Requests with which a trainer reads and writes what pservers hold, between its steps. They are
// made without the lock, from the map alone, and are short enough that a pserver never queues a
// copy of a whole table.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "blockmap/block_map.h"
#include "runtime/wire/buffer.h"
#include "runtime/wire/message.h"

namespace blockmap::client {

struct StoreRequest {
  // It is about one of the two. A read goes to the primary, and a write to every owner.
  const Block* block = nullptr;
  const Persistable* replicated = nullptr;
  bool writes = false;
  wire::Control message;
  wire::SharedBuffer attachment;
  int64_t max_reply_bytes = 0;
};

// Each call below that takes a reference to what is left drops from it what its requests cover.
class StoreRequests {
 public:
  struct Range {
    int persistable = 0;
    const Variable* variable = nullptr;  // Null for replicated state.
    int64_t element_bytes = 1;
    int64_t offset_elements = 0;
    int64_t bytes = 0;
  };
  // A hashed table's rows, a tensor of its optimizer's state, or without a persistable its codes.
  struct Column {
    const Variable* table = nullptr;
    std::optional<int> persistable;
  };
  // A key's code, and where its row is in the caller's memory.
  using KeyedRow = std::pair<int64_t, wire::Bytes>;

  // `map` must outlive it.
  explicit StoreRequests(const BlockMap& map);

  absl::StatusOr<Range> FindRange(const std::string& persistable, int64_t offset_elements,
                                  int64_t bytes) const;
  StoreRequest ReadSome(Range& left) const;
  // `values` end where the range does.
  StoreRequest WriteSome(Range& left, wire::Bytes values) const;

  absl::StatusOr<Column> FindColumn(const std::string& persistable) const;
  static StoreRequest ReadKeys(const Column& column, int64_t first_shard);
  // `rows` have ascending codes, and must fit one attachment.
  static std::vector<StoreRequest> WriteKeys(const Column& column, std::span<const KeyedRow> rows);
  // `codes` ascend.
  static StoreRequest RetainSomeKeys(const Variable& table, int64_t& next_shard,
                                     std::span<const int64_t>& codes);

 private:
  absl::StatusOr<int> FindPersistable(const std::string& name) const;
  // The variable whose blocks it follows, if any.
  const Variable* OwnerOf(const Persistable& persistable) const;
  void TakePiece(Range& left, wire::Range& piece, StoreRequest& request) const;

  const BlockMap& map_;
  absl::flat_hash_map<std::string, int> persistables_;
};

}  // namespace blockmap::client

// Where values lie in the memory that processes share. Both sides work it out from the map.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "blockmap/block_map.h"

namespace blockmap {

inline constexpr int64_t kNowhere = -1;

// The distinct keys of a hashed table that one pull or push may have: 1 GiB with their rows.
int64_t MaxKeys(const Variable& table);

// The index of the block that holds an element, which must lie within the variable.
int BlockIndexAt(const Variable& variable, int64_t offset_elements);

struct OwnedBlock {
  const Variable* variable = nullptr;
  const Block* block = nullptr;
  int variable_index = 0;
  int64_t element_bytes = 0;
  int64_t row_elements = 0;
  int64_t arena_offset = kNowhere;  // In bytes. A table that is pulled by rows is not in the arena.

  int64_t bytes() const { return block->size_elements * element_bytes; }
  int64_t offset_bytes() const { return block->offset_elements * element_bytes; }
  int64_t rows() const { return block->size_elements / row_elements; }
  int64_t first_row() const { return block->offset_elements / row_elements; }
  int64_t row_bytes() const { return row_elements * element_bytes; }
  bool HasRow(int64_t row) const { return row >= first_row() && row < first_row() + rows(); }
  // That one pull or push may name.
  int64_t max_ids() const { return variable->hashing ? MaxKeys(*variable) : rows(); }
  // A large block starts as far into a page as it does in the whole variable, so that
  // a trainer can map its pages into place.
  bool is_page_congruent() const;
};

// A pserver's blocks, replicas included, in the order of the map.
struct PserverArena {
  // The index of the block with that id, if it is one of these.
  std::optional<int> Find(int64_t id) const;
  // Likewise, and quickly if it is at `last` or next to it, as the blocks of a step mostly are.
  std::optional<int> FindNear(int64_t id, int last) const {
    for (const int index : {last, last + 1, last - 1}) {
      if (index >= 0 && index < std::ssize(ids) && ids[index] == id) return index;
    }
    return Find(id);
  }

  std::vector<OwnedBlock> blocks;
  std::vector<int64_t> ids;  // Of `blocks`.
  int64_t bytes = 0;
};

// One for each pserver. They point into `map`.
std::vector<PserverArena> PserverArenas(const BlockMap& map);

// A trainer's whole variables. Its shared memory holds their gradients, and then in the same layout
// what pservers answer: a copy of the values in async mode, and the combined gradients of a preview
// in sync mode. After those comes room for the rows of a step.
struct TrainerArena {
  explicit TrainerArena(const BlockMap& map);

  std::vector<int64_t> offsets;  // By variable. kNowhere for a table that is pulled by rows.
  int64_t bytes = 0;             // Of one copy, in whole pages.
  int64_t dense_bytes = 0;       // Of the copies that every step uses.

  struct RowRoom {
    int64_t offset = 0;  // Of the room for pulled rows. That for pushed ones follows.
    int64_t bytes = 0;   // Of each.
  };
  std::vector<RowRoom> row_rooms;  // By variable.
  int64_t shared_bytes = 0;
};

}  // namespace blockmap

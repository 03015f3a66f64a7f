#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace blockmap::checkpoint {

// Some rows of a table. An id is a hashed table's code, or the number of a bounded table's row.
struct RowSet {
  std::vector<int64_t> ids;                     // Ascending.
  std::vector<std::vector<std::byte>> columns;  // Each has a row for each id.
  std::vector<int64_t> removed;  // In a difference: the ids that have lost their rows.
};

}  // namespace blockmap::checkpoint

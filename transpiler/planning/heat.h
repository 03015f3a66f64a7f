// How a variable's traffic lies over its rows.
#pragma once

#include <cstdint>
#include <vector>

namespace blockmap {

// Ranges of rows from row 0 on. Within a range every row is as hot.
class Heat {
 public:
  void Extend(int64_t end_row, double traffic);

  const std::vector<int64_t>& end_rows() const { return end_rows_; }
  // Rows past the last range have none.
  double Between(int64_t first_row, int64_t end_row) const {
    return Below(end_row) - Below(first_row);
  }
  double total() const { return totals_.empty() ? 0 : totals_.back(); }
  double HottestRow() const;

 private:
  double Below(int64_t row) const;

  std::vector<int64_t> end_rows_;
  std::vector<double> totals_;  // Up to each range's end.
};

// For a table that nobody has measured, what the fresh layout's bands assume too: each doubling of
// the id brings as much traffic as the one before.
Heat AssumedHeat(int64_t rows);

}  // namespace blockmap

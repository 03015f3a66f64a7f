#include "transpiler/planning/heat.h"

#include <algorithm>

namespace blockmap {

void Heat::Extend(int64_t end_row, double traffic) {
  totals_.push_back(total() + traffic);
  end_rows_.push_back(end_row);
}

double Heat::Below(int64_t row) const {
  const size_t range = std::ranges::upper_bound(end_rows_, row) - end_rows_.begin();
  if (range == end_rows_.size()) return total();
  const int64_t first = range == 0 ? 0 : end_rows_[range - 1];
  const double before = range == 0 ? 0 : totals_[range - 1];
  const double part =
      static_cast<double>(row - first) / static_cast<double>(end_rows_[range] - first);
  return std::min(before + (totals_[range] - before) * part, totals_[range]);
}

double Heat::HottestRow() const {
  double hottest = 0;
  for (const int64_t end : end_rows_) hottest = std::max(hottest, Between(end - 1, end));
  return hottest;
}

Heat AssumedHeat(int64_t rows) {
  // A row travels once a step however often the batch names it, which flattens the head.
  constexpr int64_t kFlatRows = 1024;
  Heat heat;
  for (int64_t first = 0; first < rows;) {
    const int64_t width = (first + kFlatRows) / 8;
    const int64_t end = std::min(first + width, rows);
    heat.Extend(end, static_cast<double>(end - first) / static_cast<double>(width));
    first = end;
  }
  return heat;
}

}  // namespace blockmap

#include "plan/map_layout.h"

#include <algorithm>

#include "base/log.h"
#include "base/status.h"
#include "base/text.h"

namespace blockmap {
namespace {

// A longer cell sticks out, or one of them would lengthen every line of its table.
constexpr size_t kMaxColumnBytes = 128;

}  // namespace

std::string OneLine(absl::string_view text) {
  std::string quoted = Quote(text);
  const size_t harmless =
      std::ranges::count_if(text, [](char c) { return c == '\'' || c == '\\'; });
  return quoted.size() == text.size() + harmless + 2 ? std::string(text) : quoted;
}

std::string RowsText(Rows rows) {
  if (rows.count == 0) return "none";
  if (rows.count == 1) return absl::StrCat(rows.first);
  return absl::StrCat(rows.first, "-", rows.first + rows.count - 1);
}

std::string OwnersText(const Block& block) {
  std::string text = absl::StrCat(block.pserver);
  for (const int replica : block.replicas) absl::StrAppend(&text, "+", replica);
  return text;
}

void Columns::Add(std::initializer_list<absl::AlphaNum> cells) {
  CHECK_EQ(cells.size(), widths_.size());
  auto width = widths_.begin();
  for (const absl::AlphaNum& cell : cells) {
    cells_.emplace_back(cell.Piece());
    if (cell.size() <= kMaxColumnBytes) *width = std::max(*width, cell.size());
    ++width;
  }
}

std::string Columns::Text() const {
  std::string text;
  for (size_t i = 0; i < cells_.size(); ++i) {
    const size_t column = i % widths_.size();
    const bool last = column + 1 == widths_.size();
    const size_t padding = widths_[column] - std::min(widths_[column], cells_[i].size());
    text.append(2 + (alignment_[column] == 'r' ? padding : 0), ' ');
    text += cells_[i];
    if (last) {
      text += '\n';
    } else if (alignment_[column] == 'l') {
      text.append(padding, ' ');
    }
  }
  return text;
}

}  // namespace blockmap

// The pieces that the text reports share.
#pragma once

#include <initializer_list>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "plan/figures.h"

namespace blockmap {

// A sentence or an endpoint as it is, or quoted if it would disturb a line.
std::string OneLine(absl::string_view text);

// "0-31", "7" or "none".
std::string RowsText(Rows rows);

// "2" for a block without replicas, and "2+0+3" for one whose replicas are on pservers 0 and 3.
std::string OwnersText(const Block& block);

// Aligned columns, indented by two spaces. Widths are counted in bytes, so users' names belong in
// the last column, which is not padded.
class Columns {
 public:
  // `alignment` has an 'l' or an 'r' for each column.
  explicit Columns(absl::string_view alignment)
      : alignment_(alignment), widths_(alignment.size()) {}

  void Add(std::initializer_list<absl::AlphaNum> cells);
  std::string Text() const;

 private:
  std::string alignment_;
  std::vector<size_t> widths_;
  std::vector<std::string> cells_;  // Row after row.
};

}  // namespace blockmap

// Spells users' names and our figures in messages, logs and reports.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace blockmap {

// A Python string literal on one line, whatever `name` holds. Control characters, line separators
// and direction overrides are escaped, and so is anything that would pass for a block map line.
std::string Quote(absl::string_view name);

// `name` as it is where that is unambiguous, and quoted otherwise.
std::string QuoteIfOdd(absl::string_view name);

// "[64, 512]".
std::string ShapeText(std::span<const int64_t> shape);

// "512 B", "1.5 KiB", "3.2 GiB".
std::string BytesText(int64_t bytes);

// "1 block", "3 blocks".
std::string Counted(int64_t count, absl::string_view noun);

// Ascending indexes with their runs folded: "1, 4-7".
std::string IndexRanges(std::span<const int> indexes);

// Reads "4GiB", "1.5 GB" or "4096". A bare "4G" could be either kind of unit and is refused.
absl::StatusOr<int64_t> ParseBytes(absl::string_view text);

bool IsUtf8(absl::string_view text);

// The same bytes, as characters.
inline absl::string_view AsText(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

}  // namespace blockmap

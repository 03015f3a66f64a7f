// Keeps what is printed or stored once for each of many items from growing with a long name.
#pragma once

#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"

namespace blockmap {

// `text`, or its start and "..." if it is longer than any name that a person would give.
inline std::string Abridged(absl::string_view text) {
  size_t kept = 512;
  if (text.size() <= kept) return std::string(text);
  // No UTF-8 character is cut in two.
  while (kept > 0 && (static_cast<unsigned char>(text[kept]) & 0xC0U) == 0x80) --kept;
  return absl::StrCat(text.substr(0, kept), "...");
}

}  // namespace blockmap

#pragma once

#include <string>

#include "absl/strings/str_replace.h"

namespace blockmap::tuner {

// For the text of an HTML or SVG element, or a quoted attribute.
inline std::string Escaped(absl::string_view text) {
  return absl::StrReplaceAll(
      text, {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}, {"'", "&#39;"}});
}

}  // namespace blockmap::tuner

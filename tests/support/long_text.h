// Inputs of a size at which quadratic work would outlast the test's time limit.
#pragma once

#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"

namespace blockmap::test {

inline std::string Repeated(absl::string_view part, size_t times) {
  std::string text(part);
  while (text.size() < part.size() * times) text += text;
  text.resize(part.size() * times);
  return text;
}

// `pattern` with its one # as 0, 1, 2 and so on.
inline std::string Numbered(absl::string_view pattern, int count, absl::string_view separator) {
  const size_t mark = pattern.find('#');
  std::string text;
  for (int i = 0; i < count; ++i) {
    absl::StrAppend(&text, i == 0 ? "" : separator, pattern.substr(0, mark), i,
                    pattern.substr(mark + 1));
  }
  return text;
}

}  // namespace blockmap::test

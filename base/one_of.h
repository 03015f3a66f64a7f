#pragma once

#include <algorithm>
#include <initializer_list>

#include "absl/strings/string_view.h"

namespace blockmap {

inline bool IsOneOf(absl::string_view name, std::initializer_list<absl::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

}  // namespace blockmap

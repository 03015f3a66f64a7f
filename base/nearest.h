// Guesses what a mistyped name was meant to be.
#pragma once

#include <span>

#include "absl/strings/string_view.h"

namespace blockmap {

// The one of `known` that is most like `name`. There must be at least one.
absl::string_view Nearest(absl::string_view name, std::span<const absl::string_view> known);

}  // namespace blockmap

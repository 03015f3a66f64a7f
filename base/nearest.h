// Guesses what a mistyped name was meant to be.
#pragma once

#include <span>

#include "absl/strings/string_view.h"

namespace blockmap {

// The one of `known` that is most like `name`, among those that differ from it by a few typing
// errors or by whole words at one end. Empty if there is none.
absl::string_view Nearest(absl::string_view name, std::span<const absl::string_view> known);

}  // namespace blockmap

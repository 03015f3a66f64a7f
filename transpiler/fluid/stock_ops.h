#pragma once

#include "absl/strings/string_view.h"

namespace blockmap::fluid {

// Whether Paddle 1.8.5 has an op of this type.
bool IsStockOp(absl::string_view type);

}  // namespace blockmap::fluid

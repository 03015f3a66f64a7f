// Checks values that do not come from an update, but from a trainer's write or from a file.
#pragma once

#include <cstddef>
#include <span>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace blockmap::update {

// Refuses a NaN among `values` of the variable `name`, which need not be aligned. An infinity is
// allowed, since a model may use it on purpose, for example to forbid a transition in a CRF.
absl::Status CheckHasNoNan(absl::string_view name, absl::string_view dtype,
                           std::span<const std::byte> values);

}  // namespace blockmap::update

// The check of values that come from outside the update: a trainer's writes, and a file's.
#pragma once

#include <cstddef>
#include <span>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace blockmap::update {

// Refuses a NaN among `values` of the variable `name`, which need not be aligned. An infinity may
// be meant, as for a forbidden transition.
absl::Status CheckHasNoNan(absl::string_view name, absl::string_view dtype,
                           std::span<const std::byte> values);

}  // namespace blockmap::update

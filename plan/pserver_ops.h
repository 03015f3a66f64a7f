// The ops that a native pserver has. The transpiler links no runtime, so it asks here; a test holds
// these lists to the runtime's own tables.
#pragma once

#include "absl/container/flat_hash_set.h"
#include "absl/strings/string_view.h"

namespace blockmap {

using OpTypes = absl::flat_hash_set<absl::string_view>;

// For a block of a parameter, its gradient and its state.
const OpTypes& OpsOnBlocks();

// For schedules and initializers.
const OpTypes& OpsOnWholeTensors();

}  // namespace blockmap

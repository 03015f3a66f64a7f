#pragma once

#include "runtime/checkpoint/export_notes.h"
#include "runtime/checkpoint/row_reader.h"

namespace blockmap::checkpoint {

// It reads a few megabytes of each variable, so that a delta need not read whole tables.
absl::StatusOr<StepId> StepIdOf(const Source& source);

}  // namespace blockmap::checkpoint

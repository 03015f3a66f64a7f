// Decides which embedding tables trainers can use without ever holding them.
#pragma once

#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "plan/program/dataflow.h"
#include "transpiler/analysis/model.h"

namespace blockmap {

// The tables that some lookup marks `is_distributed`, in order of first use.
std::vector<std::string> DistributedTables(const Program& program);

// Sets `pull_rows` and `push_rows`, or `pulled_whole_reason`, of each table of the model that has a
// sparse gradient or is distributed. Refuses a distributed one that would have to be pulled whole.
absl::Status FindRemoteTables(Model& model);

// Marks the ops that must run before `op` can, whether for their values or because they use the
// same names, and that are not marked yet. Returns those.
std::vector<int> MarkPrerequisites(const Dataflow& flow, int op, std::vector<bool>& marked);

// Refuses an update op that, in one process, sees a row of a sparse gradient once for each time
// that its id occurs, and is not linear. Pservers see each row once.
absl::Status CheckSparseGradientUses(const Model& model);

}  // namespace blockmap

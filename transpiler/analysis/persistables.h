// Checks that the variables which outlive a step can start, and live, where the model puts them.
#pragma once

#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"
#include "plan/program/dataflow.h"
#include "transpiler/analysis/model.h"

namespace blockmap {

// Refuses a startup program that does not give `wanted`, as the main program declares it, a value.
absl::Status CheckInitialised(const Var& wanted, const Program& startup, const Dataflow& flow);

// Refuses a pserver startup program that could not run alone. Afterwards it declares each
// persistable with the shape that the update does.
absl::Status SettlePserverStartup(Model& model);

// The update's persistables that trainers have too, other than the served ones.
absl::flat_hash_set<absl::string_view> PersistablesOnBothSides(const Model& model);

// Refuses a tensor that trainers use and the update changes, since only parameters come back.
absl::Status CheckStateStaysOnPservers(const Model& model);

}  // namespace blockmap

// Matches a model's variables with those of the checkpoint that it continues from.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "plan/model_changes.h"
#include "runtime/checkpoint/manifest.h"

namespace blockmap::checkpoint {

struct Continuation {
  struct Origin {
    std::string name;      // In the checkpoint.
    int64_t elements = 0;  // So many of the first are kept. Fewer than it has if it has grown.
  };

  // Whether the checkpoint is of this very model, so that all is kept.
  bool is_same_model = true;
  // By the model's name. A variable or a state that has none starts as in a fresh job.
  std::map<std::string, Origin> origins;
  // For the log: a line on each variable that is simply kept, and one on each of the others.
  std::vector<std::string> kept;
  std::vector<std::string> changed;
};

// Refuses `changes` that are malformed, which needs no checkpoint.
absl::Status CheckModelChanges(const ModelChanges& changes);

// The name that a checkpoint's tensor has in the model, or nothing if it is left out.
std::optional<std::string> NameInModel(const std::string& saved, const ModelChanges& changes);

// Refuses a variable whose type or shape conflicts, and a model that has nothing in common.
absl::StatusOr<Continuation> MatchModel(const Manifest& manifest, const BlockMap& map,
                                        const ModelChanges& changes);

}  // namespace blockmap::checkpoint

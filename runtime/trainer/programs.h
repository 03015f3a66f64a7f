// The programs that a trainer runs: the plan's own, and three parts of its step.
#pragma once

#include "absl/status/statusor.h"
#include "blockmap/client.h"
#include "plan/program/program.h"

namespace blockmap {

struct TrainerPrograms {
  BlockMap map;
  Program startup;
  Program step;
  // What a step without samples still runs, so that counters advance alike on all trainers.
  Program idle_step;
  // What the loss needs, as in a test and without writing any persistable.
  Program evaluation;
  // The requests for rows whose ids follow from the batch alone, and the ops that compute those.
  Program prefetch;
};

// Refuses a plan with ops that the trainer lacks, and names them all.
absl::StatusOr<TrainerPrograms> ReadTrainerPrograms(const JobOptions& job);

}  // namespace blockmap

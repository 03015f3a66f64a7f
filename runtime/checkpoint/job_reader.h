// Reads all of a checkpoint but its shards.
#pragma once

#include <filesystem>

#include "plan/model_changes.h"
#include "runtime/checkpoint/writer.h"

namespace blockmap::checkpoint {

struct JobReading {
  int trainers = 1;          // Of the job that reads, which may differ from the one that saved.
  bool with_states = false;  // Or else only the counts of steps are read.
  bool is_new_data = false;  // For --continue-from: steps and places in the data are forgotten.
};

absl::StatusOr<JobRecord> ReadJob(const std::filesystem::path& path, const Manifest& manifest,
                                  const JobReading& reading);

// Equal for processes that have read the same checkpoint, with the same changes.
uint64_t IdentityOf(const Manifest& manifest, const ModelChanges& changes);

}  // namespace blockmap::checkpoint

// Lets a pserver that its engine starts again, with the same arguments, tell that from a new job.
#pragma once

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"

namespace blockmap::launcher {

// Whether the checkpoints in `folder`, if there are any, are those of the job with this id. A job
// that finds none marks the folder as its own.
absl::StatusOr<bool> MarkCheckpointsAsOwn(const std::filesystem::path& folder,
                                          const std::string& job_id);

}  // namespace blockmap::launcher

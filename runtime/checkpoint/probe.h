// A trial of what a save does, with which a job proves before its first step that it can save.
// Pserver 0 writes into a folder whose name is new, so that no cache can know it. Every other
// pserver must then find that folder, and write there too.
#pragma once

#include <filesystem>
#include <string>

#include "runtime/checkpoint/markers.h"

namespace blockmap::checkpoint {

std::filesystem::path ProbePath(const std::filesystem::path& folder, int64_t job_token);

// Whether it is the name of a probe, or of another hidden folder that holds nothing of value.
bool IsScratchName(const std::string& name);

// The refusal, with its remedy.
absl::Status CannotSaveIn(const std::filesystem::path& folder, const absl::Status& cause);

struct ProbeResult {
  bool can_remove = false;
};

// On pserver 0, which removes ProbePath once the others have answered.
absl::StatusOr<ProbeResult> StartProbe(FileSystem& disk, const std::filesystem::path& folder,
                                       int64_t job_token);

// On the others. If `folder` is not the one that pserver 0 sees, it is left as it was.
absl::Status AnswerProbe(FileSystem& disk, const std::filesystem::path& folder,
                         const WriterId& writer);

}  // namespace blockmap::checkpoint

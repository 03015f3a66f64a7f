// Keeps a plan from being replaced while a job runs on it.
//
// The lock is an flock on the plan's map. So a job needs no right to write the folder and adds no
// file to it, and the kernel lets go for a process that dies. On a file system without locks both
// sides get their way.
#pragma once

#include <filesystem>
#include <optional>
#include <utility>

#include "base/files.h"

namespace blockmap {

class PlanLock {
 public:
  // For any number of a job's processes. Take it before reading the plan; it waits for a writer
  // that is committing one. A folder without a plan is left for the reader to refuse.
  static PlanLock ForJob(const std::filesystem::path& folder);

  // For the folder's one writer, until it has committed. Nothing if a job has the plan.
  static std::optional<PlanLock> ForWriter(const std::filesystem::path& folder);

 private:
  explicit PlanLock(FileDescriptor map) : map_(std::move(map)) {}

  FileDescriptor map_;
};

}  // namespace blockmap

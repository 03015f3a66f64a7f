// Where the jobs that a script runs in turn keep their checkpoints. Jobs count from 1.
#pragma once

#include <algorithm>
#include <filesystem>
#include <functional>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace blockmap {

// The first job has `folder` itself, since nobody knows yet whether another will follow.
inline std::filesystem::path FolderOfJob(const std::filesystem::path& folder, int job) {
  return job <= 1 ? folder : folder / absl::StrCat("job-", job);
}

// The last comes first. Job 1 is always among them.
inline std::vector<int> JobsWithFolders(const std::filesystem::path& folder) {
  std::vector<int> jobs = {1};
  std::error_code absent;
  for (const auto& entry : std::filesystem::directory_iterator(folder, absent)) {
    int job = 0;
    if (absl::SimpleAtoi(absl::StripPrefix(entry.path().filename().string(), "job-"), &job) &&
        FolderOfJob(folder, job) == entry.path() && entry.is_directory(absent)) {
      jobs.push_back(job);
    }
  }
  std::ranges::sort(jobs, std::greater());
  return jobs;
}

}  // namespace blockmap

// What all pservers of a job have answered at one time, as text and as JSON.
#pragma once

#include <chrono>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/wire.pb.h"

namespace blockmap::cli {

struct JobStatus {
  struct Pserver {
    std::string endpoint;
    absl::StatusOr<wire::Status> answer;
  };

  int CountSilent() const;

  std::chrono::steady_clock::time_point time;
  std::vector<Pserver> pservers;
};

// A line for each pserver.
std::string StatusLines(const JobStatus& now);
// With an `earlier` one, rates are those since then. Else they are those since the job started.
std::string StatusTable(const JobStatus& now, const JobStatus* earlier);
// On one line. docs/monitoring.md defines it.
std::string StatusJson(const JobStatus& now, const JobStatus* earlier);

}  // namespace blockmap::cli

// What `blockmap resize` asks of a job's pservers.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "blockmap/client.h"
#include "runtime/job/roster.h"

namespace blockmap {

struct JobDescription {
  // Or else the pserver is starting, between epochs or in no job, and the rest is empty.
  bool is_in_force = false;
  bool is_migrating = false;  // Only the coordinator knows.
  bool has_started = false;   // Its job has, though no epoch need be in force.
  std::optional<int64_t> memory_bytes;
  Roster roster{0};
  BlockMap map;  // The plan's, with the epoch's endpoints.
  bool keeps_source = false;
  // These two are empty unless they were asked for.
  std::string source;
  std::string profile;  // This pserver's line of one.
};

// The pserver holds its updates up while it packs these.
struct DescriptionExtras {
  bool source = false;
  bool profile = false;
};

// `job` gives the credentials and the failure timeout. A pserver that does not answer is
// kUnavailable.
absl::StatusOr<JobDescription> DescribeJob(const std::string& endpoint, const JobOptions& job,
                                           DescriptionExtras extras = {});

// Asks the coordinator to move to `map`, and waits until it refuses or hangs up. The latter is OK,
// and a description then tells which layout the job goes on with.
absl::Status AskForResize(const std::string& endpoint, const JobOptions& job, uint32_t epoch,
                          const BlockMap& map);

}  // namespace blockmap

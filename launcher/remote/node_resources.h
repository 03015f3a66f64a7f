// What a job needs of each machine, besides its processes.
#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "launcher/job/ports.h"
#include "launcher/local/local_job.h"
#include "proto/launch.pb.h"

namespace blockmap::launcher {

inline constexpr const char* kJobIdVariable = "BLOCKMAP_JOB_ID";

// When it goes, so do its ports and files, and all processes that have its job's id.
class NodeResources {
 public:
  NodeResources() = default;
  NodeResources(const NodeResources&) = delete;
  NodeResources& operator=(const NodeResources&) = delete;
  ~NodeResources();

  // Any request that is not about one process.
  absl::StatusOr<proto::Report::Done> Execute(const proto::Request& request);

 private:
  void KillStrays() const;
  absl::Status SetUp(const proto::Request::Setup& setup, proto::MachineFacts& facts);
  absl::Status Append(const proto::Request::Append& append);

  std::string job_id_;
  ReservedPorts ports_;
  ReservedPorts master_port_;
  std::optional<TemporaryFolder> folder_;
};

}  // namespace blockmap::launcher

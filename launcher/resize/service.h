// The launcher's part in a resize: it starts the new pservers, and ends those that are left over.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "launcher/job/job_epoch.h"
#include "launcher/resize/mailbox.h"

namespace blockmap::launcher {

// The pservers that a supervisor runs, by their indexes in the job.
class PserverPool {
 public:
  struct Pserver {
    std::string endpoint;
    std::filesystem::path log;
    bool is_alive = false;
    bool is_listening = false;
  };

  virtual ~PserverPool() = default;

  // One that was never started is not alive.
  virtual Pserver Find(int index) const = 0;
  // Starts one that joins the job. It takes `endpoints[index]` if it can, and else changes that.
  virtual absl::Status StartJoining(int index, std::vector<std::string>& endpoints) = 0;
  // Asks those to end for which the job has no place, and returns whether all of them have.
  virtual bool DismissSurplus() = 0;
};

// It serves one start of a job, and declines the requests that are meant for another.
class ResizeService {
 public:
  ResizeService(const LauncherMailbox& mailbox, PserverPool& pool);
  ResizeService(const ResizeService&) = delete;
  ResizeService& operator=(const ResizeService&) = delete;
  ~ResizeService();

  // Call it often. It waits for no process.
  void Advance(const JobEpoch& epoch);

 private:
  void Decline();
  absl::Status StartMissing(const JobEpoch& epoch);
  // Absent while the request is still being worked on.
  std::optional<LauncherAnswer> FindAnswer(const JobEpoch& epoch);

  const LauncherMailbox& mailbox_;
  PserverPool& pool_;
  std::optional<LauncherRequest> request_;
  std::vector<std::string> endpoints_;
  std::vector<int> awaited_;  // The pservers that must listen before the answer.
};

}  // namespace blockmap::launcher

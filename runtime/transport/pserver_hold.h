// Keeps a launcher's pservers for a script's next job. job_sequence.h is their side.
#pragma once

#include <future>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "blockmap/client.h"
#include "runtime/transport/access.h"
#include "runtime/transport/opening.h"

namespace blockmap::transport {

class PserverHold {
 public:
  // Returns once the pservers of `options` know that the job with this number may follow, so call
  // it before leaving the one before. Fails if one cannot serve another job.
  static absl::StatusOr<std::unique_ptr<PserverHold>> Take(const JobOptions& options, int job);
  // The hold lapses, unless that job has begun.
  ~PserverHold();

  // No job follows, so the pservers may exit.
  void Release();

 private:
  PserverHold(std::vector<std::string> endpoints, Access access, int job)
      : endpoints_(std::move(endpoints)), access_(std::move(access)), job_(job) {}

  absl::Status Tell(Service service, int attempts) const;
  void StopRenewing();

  const std::vector<std::string> endpoints_;
  const Access access_;
  const int job_;
  std::promise<void> stop_;
  std::thread renewer_;
};

}  // namespace blockmap::transport

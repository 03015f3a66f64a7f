// A plan whose pservers run on threads of the test, on free loopback ports.
#pragma once

#include <functional>
#include <future>
#include <memory>
#include <vector>

#include "blockmap/client.h"
#include "blockmap/transpile.h"
#include "launcher/job/ports.h"
#include "plan/plan.h"
#include "runtime/pserver/pserver.h"
#include "tests/support/locations.h"

namespace blockmap::test {

class ServedPlan {
 public:
  // `options.pservers` is a count.
  ServedPlan(const ProgramPair& programs, const TranspileOptions& options,
             Transport transport = Transport::kAuto, PserverOptions pserver = {});

  const JobOptions& job() const { return job_; }
  std::unique_ptr<Client> Connect(int rank = 0) const;
  // Starts the pservers that `plan` has more, and moves the job to it while `train` is called.
  absl::Status Resize(Plan plan, const std::function<void()>& train);
  // Waits for the pservers, and returns the first failure.
  absl::Status Outcome();

 private:
  ScratchFolder folder_;
  launcher::ReservedPorts ports_;
  JobOptions job_;
  PserverOptions pserver_;
  std::vector<launcher::ReservedPorts> later_ports_;
  Plan next_;
  std::vector<std::future<absl::Status>> pservers_;
};

}  // namespace blockmap::test

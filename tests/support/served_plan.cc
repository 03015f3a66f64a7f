#include "tests/support/served_plan.h"

#include "base/log.h"
#include "base/status.h"
#include "plan/folder.h"
#include "tests/support/plans.h"

namespace blockmap::test {

ServedPlan::ServedPlan(const ProgramPair& programs, const TranspileOptions& options,
                       Transport transport, PserverOptions pserver)
    : ports_(launcher::ReserveFreePorts(std::stoi(options.pservers)).value()),
      job_{.plan = folder_ / "plan",
           .pservers = ports_.endpoints,
           .transport = transport,
           .connect_timeout = std::chrono::seconds(60)} {
  Plan plan = VerifiedPlan(programs, options).value();
  CHECK(WritePlan(plan, job_.plan).ok());
  pserver.job = job_;
  for (; pserver.index < std::ssize(job_.pservers); ++pserver.index) {
    pservers_.push_back(std::async(std::launch::async, RunPserver, pserver));
  }
}

std::unique_ptr<Client> ServedPlan::Connect(int rank) const {
  return Client::Connect(job_, rank).value();
}

absl::Status ServedPlan::Outcome() {
  absl::Status outcome;
  for (std::future<absl::Status>& pserver : pservers_) outcome.Update(pserver.get());
  return outcome;
}

}  // namespace blockmap::test

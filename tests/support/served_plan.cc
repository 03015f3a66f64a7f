#include "tests/support/served_plan.h"

#include "base/log.h"
#include "base/status.h"
#include "plan/folder.h"
#include "runtime/pserver/resize_client.h"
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
  pserver.make_programs = [this](const std::string& /*source*/, const BlockMap& /*map*/,
                                 int index) { return next_.pservers[index]; };
  pserver_ = pserver;
  for (; pserver.index < std::ssize(job_.pservers); ++pserver.index) {
    pservers_.push_back(std::async(std::launch::async, RunPserver, pserver));
  }
}

std::unique_ptr<Client> ServedPlan::Connect(int rank) const {
  return Client::Connect(job_, rank).value();
}

absl::Status ServedPlan::Resize(Plan plan, const std::function<void()>& train) {
  next_ = std::move(plan);
  std::vector<std::string>& endpoints = pserver_.job.pservers;
  while (endpoints.size() < next_.pservers.size()) {
    later_ports_.push_back(launcher::ReserveFreePorts(1).value());
    endpoints.push_back(later_ports_.back().endpoints.front());
    PserverOptions joiner = pserver_;
    joiner.job.plan.clear();
    joiner.index = static_cast<int>(endpoints.size()) - 1;
    joiner.joins = true;
    pservers_.push_back(std::async(std::launch::async, RunPserver, joiner));
    while (!DescribeJob(endpoints.back(), job_).ok()) train();
  }
  endpoints.resize(next_.pservers.size());
  next_.map.pservers = endpoints;
  ASSIGN_OR_RETURN(const JobDescription before, DescribeJob(endpoints.front(), job_));
  std::future<absl::Status> asked = std::async(std::launch::async, [&] {
    return AskForResize(endpoints.front(), job_, before.roster.epoch, next_.map);
  });
  while (asked.wait_for(std::chrono::seconds(0)) != std::future_status::ready) train();
  train();
  ASSIGN_OR_RETURN(const JobDescription after, DescribeJob(endpoints.front(), job_));
  RETURN_IF_ERROR(asked.get());
  return after.map.fingerprint == next_.map.fingerprint ? absl::OkStatus()
                                                        : absl::AbortedError("nothing has moved");
}

absl::Status ServedPlan::Outcome() {
  absl::Status outcome;
  for (std::future<absl::Status>& pserver : pservers_) outcome.Update(pserver.get());
  return outcome;
}

}  // namespace blockmap::test

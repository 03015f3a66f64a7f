#include "runtime/transport/pserver_hold.h"

#include "base/status.h"
#include "runtime/job/background.h"
#include "runtime/transport/job_sequence.h"
#include "runtime/transport/tcp_caller.h"

namespace blockmap::transport {
namespace {

// A pserver's port is closed for a moment between two jobs.
constexpr int kHoldAttempts = 10;
// And for seconds while it frees a large table. One that misses its release takes that for a
// failure.
constexpr int kReleaseAttempts = 250;
constexpr std::chrono::milliseconds kHoldRetryPause(20);
constexpr std::chrono::seconds kHoldCallTimeout(2);

}  // namespace

absl::StatusOr<std::unique_ptr<PserverHold>> PserverHold::Take(const JobOptions& options, int job) {
  ASSIGN_OR_RETURN(Access access, Access::Of(options));
  std::unique_ptr<PserverHold> hold(new PserverHold(options.pservers, std::move(access), job));
  RETURN_IF_ERROR(hold->Tell(Service::kHold, kHoldAttempts));
  hold->renewer_ = std::thread([self = hold.get(), stop = hold->stop_.get_future()] {
    while (stop.wait_for(JobSequence::kHoldPeriod) == std::future_status::timeout) {
      // The next job reports a pserver that is gone.
      Catching([&] { return self->Tell(Service::kHold, 1); }).IgnoreError();
    }
  });
  return hold;
}

PserverHold::~PserverHold() { StopRenewing(); }

void PserverHold::StopRenewing() {
  if (!renewer_.joinable()) return;
  stop_.set_value();
  renewer_.join();
}

void PserverHold::Release() {
  StopRenewing();
  // For one that does not hear it, the hold lapses.
  Tell(Service::kRelease, kReleaseAttempts).IgnoreError();
}

absl::Status PserverHold::Tell(Service service, int attempts) const {
  using Outcome = CallResult::Outcome;
  std::vector<std::string> untold = endpoints_;
  absl::Status failure;
  bool is_refused = false;
  for (int attempt = 0; attempt < attempts && !untold.empty(); ++attempt) {
    if (attempt > 0) std::this_thread::sleep_for(kHoldRetryPause);
    EventLoop loop;
    for (const std::string& endpoint : std::exchange(untold, {})) {
      const auto note = [&, endpoint](const CallResult& result) {
        if (result.outcome == Outcome::kAccepted) return;
        is_refused |= result.outcome == Outcome::kRefused;
        if (result.outcome != Outcome::kRefused) untold.push_back(endpoint);
        failure = BadInput("the pserver at ", endpoint, " does not stay: ", result.text);
      };
      MakeCall(loop, {endpoint, access_, service, kHoldCallTimeout, job_}, note);
    }
    loop.run();
  }
  return is_refused || !untold.empty() ? failure : absl::OkStatus();
}

}  // namespace blockmap::transport

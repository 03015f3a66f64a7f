#include "runtime/pserver/plan_receiver.h"

#include "base/status.h"
#include "plan/codec/codec.h"
#include "plan/map_json.h"
#include "runtime/job/dismissal.h"
#include "runtime/transport/network.h"
#include "runtime/wire/text.h"

namespace blockmap::pserver {
namespace {

absl::StatusOr<PserverPlan> ParseShare(wire::Bytes bytes) {
  wire::PlanShare share;
  if (!share.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) {
    return BadInput("its plan is malformed");
  }
  PserverPlan plan;
  ASSIGN_OR_RETURN(plan.map, ParseBlockMap(share.map()));
  ASSIGN_OR_RETURN(plan.programs.main, ParseProgram(share.main()));
  ASSIGN_OR_RETURN(plan.programs.startup, ParseProgram(share.startup()));
  plan.source = std::move(*share.mutable_source());
  if (share.has_default_seed()) plan.default_seed = share.default_seed();
  return plan;
}

class PlanReceiver final : private connection::Handler {
 public:
  PlanReceiver(const JobOptions& job, int index, const transport::JobSequence& jobs,
               Reporter& reporter)
      : index_(index), jobs_(jobs), node_(job, *this, reporter) {}

  connection::Node& node() { return node_; }
  std::optional<PserverPlan> TakePlan() { return std::move(plan_); }

 private:
  absl::StatusOr<int64_t> AdmitAttachment(connection::Connection& sender,
                                          const connection::Envelope& envelope) override {
    if (!envelope.message.has_plan()) return 0;
    const wire::Plan& plan = envelope.message.plan();
    if (plan.pserver() != index_) {
      return BadInput("it takes pserver ", index_, " for pserver ", plan.pserver(),
                      "; list the endpoints in the same order everywhere");
    }
    // A large plan may take longer to arrive than a stranger is given.
    sender.set_state(connection::Connection::State::kGuest);
    sender.heartbeat().PingEvery(plan.ping_milliseconds());
    return wire::kMaxPlanBytes;
  }

  absl::Status OnControl(connection::Connection& /*sender*/,
                         const connection::Envelope& envelope) override {
    if (envelope.attachment == nullptr) return wire::Unexpected(envelope.message);
    ASSIGN_OR_RETURN(plan_, ParseShare(envelope.attachment->bytes()));
    node_.Succeed();
    return absl::OkStatus();
  }

  // A script may take any time between two jobs.
  void CheckScriptLives() {
    const connection::Duration patience = std::max<connection::Duration>(
        node_.options().failure_timeout, 5 * transport::JobSequence::kHoldPeriod);
    if (jobs_.is_released() || IsDismissed() || jobs_.time_since_hold() > patience) node_.Succeed();
  }

  void OnTick() override {
    if (jobs_.job() > 1) return CheckScriptLives();
    const std::chrono::milliseconds timeout = node_.options().connect_timeout;
    if (node_.now() < timeout) return;
    node_.Fail(Blaming(ProcessId::Trainer(0),
                       absl::DeadlineExceededError(absl::StrCat(
                           "pserver ", index_, " has no plan, and trainer 0 sent none within ",
                           wire::SecondsText(timeout), node_.obstacle()))));
  }

  const int index_;
  const transport::JobSequence& jobs_;
  connection::Node node_;
  std::optional<PserverPlan> plan_;
};

}  // namespace

absl::StatusOr<std::optional<PserverPlan>> AwaitPlan(const JobOptions& job, int index,
                                                     const std::string& endpoint,
                                                     transport::JobSequence& jobs,
                                                     Reporter& reporter) {
  PlanReceiver receiver(job, index, jobs, reporter);
  ASSIGN_OR_RETURN(std::unique_ptr<transport::Network> network,
                   transport::Network::Start(
                       receiver.node(), {.service = transport::Service::kPlan, .jobs = &jobs}));
  // The whole job may call, and wait for this pserver to have its plan.
  RETURN_IF_ERROR(network->Listen(endpoint, job.trainers.value_or(1) + std::ssize(job.pservers)));
  reporter.Info(absl::StrCat("waiting on ", endpoint, " for trainer 0 to send the plan",
                             jobs.job() == 1 ? "" : " of another job, if it has one"));
  network->WaitUntil([&] { return receiver.node().is_over(); });
  network.reset();
  RETURN_IF_ERROR(*receiver.node().outcome());
  return receiver.TakePlan();
}

}  // namespace blockmap::pserver

#include "runtime/client/session.h"

#include <algorithm>

#include "base/status.h"
#include "runtime/client/plan_sender.h"
#include "runtime/job/current_pservers.h"
#include "runtime/memory/cgroup.h"

namespace blockmap::client {
namespace {

// Most cores are for the model. One thread carries about 10 Gbit/s under TLS.
int IoThreadsOfTrainer(const BlockMap& map) {
  constexpr int64_t kCoresForAThread = 4;
  constexpr int64_t kMaxThreads = 4;
  const int64_t affordable = UsableCores() / kCoresForAThread;
  return static_cast<int>(
      std::clamp<int64_t>(std::min(affordable, std::ssize(map.pservers)), 1, kMaxThreads));
}

}  // namespace

Session::Session(const TrainerNode::Settings& settings, BlockMap& map, Buffers& buffers,
                 Reporter& reporter, std::function<bool()> is_interrupted)
    : map_(map),
      rank_(settings.rank),
      memory_(buffers.descriptor()),
      terms_(settings.terms),
      is_interrupted_(std::move(is_interrupted)),
      trainer_(settings, map, buffers, reporter) {}

absl::Status Session::Connect() {
  ASSIGN_OR_RETURN(const std::vector<std::string> current, ReadCurrentPservers());
  const transport::NetworkOptions options = {
      .memory = memory_, .io_threads = IoThreadsOfTrainer(map_), .job = terms_.job};
  ASSIGN_OR_RETURN(network_, transport::Network::Start(trainer_.node(), options));
  network_->Call([&] { trainer_.DialPservers(current); });
  return rank_ == 0 ? SendPlanToThoseWithout() : absl::OkStatus();
}

absl::Status Session::SendPlanToThoseWithout() {
  for (size_t served = 0;; ++served) {
    std::optional<int> next;
    WaitUntil([&] {
      if (served < network_->planless().size()) next = network_->planless()[served];
      return next.has_value() || !trainer_.is_waiting() || trainer_.has_new_layout();
    });
    if (!next) return absl::OkStatus();
    RETURN_IF_ERROR(SendPlan(trainer_.node().options(), map_, *next, terms_.default_seed));
  }
}

void Session::WaitUntil(absl::FunctionRef<bool()> condition) {
  if (!is_interrupted_) return network_->WaitUntil(condition);
  while (!network_->WaitFor(std::chrono::milliseconds(100), condition)) {
    if (is_interrupted_()) network_->Call([&] { trainer_.Abort("it was interrupted"); });
  }
}

absl::Status Session::Call(absl::FunctionRef<absl::Status()> call) {
  if (is_closed_) return BadInput("the client is closed");
  const connection::Node& node = trainer_.node();
  absl::Status status;
  network_->Call([&] { status = node.outcome() ? *node.outcome() : call(); });
  return status;
}

absl::Status Session::Queue(absl::FunctionRef<absl::Status()> call) {
  if (is_closed_) return BadInput("the client is closed");
  const connection::Node& node = trainer_.node();
  return Look([&] { return node.outcome() ? *node.outcome() : call(); });
}

absl::Status Session::Wait() {
  if (is_closed_) return BadInput("the client is closed");
  std::optional<absl::Status> outcome;
  for (bool has_new_layout = true; has_new_layout;) {
    WaitUntil([&] {
      outcome = trainer_.node().outcome();
      has_new_layout = trainer_.has_new_layout();
      return has_new_layout || !trainer_.is_waiting();
    });
    if (!has_new_layout) break;
    network_->Call([&] {
      if (trainer_.has_new_layout()) trainer_.TakeNewLayout();
    });
  }
  if (outcome) return *outcome;
  absl::Status delivered = trainer_.Deliver();
  if (!delivered.ok()) network_->Call([&] { trainer_.node().Fail(delivered); });
  return delivered;
}

absl::Status Session::CallAndWait(absl::FunctionRef<absl::Status()> call) {
  RETURN_IF_ERROR(Call(call));
  return Wait();
}

absl::Status Session::Close() {
  if (is_closed_) return absl::OkStatus();
  RETURN_IF_ERROR(Wait());
  RETURN_IF_ERROR(CallAndWait([&] { return trainer_.PrepareToLeave(); }));
  RETURN_IF_ERROR(Call([&] { return trainer_.Leave(); }));
  is_closed_ = true;
  network_->WaitUntil([&] { return trainer_.node().is_over(); });
  return absl::OkStatus();
}

void Session::Abort(const std::string& reason) {
  network_->Call([&] { trainer_.Abort(reason); });
  network_->WaitUntil([&] { return trainer_.node().is_over(); });
}

}  // namespace blockmap::client

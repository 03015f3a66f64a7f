#include "runtime/pserver/migration.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "plan/map_json.h"
#include "runtime/wire/text.h"

namespace blockmap::pserver {
namespace {

// The job waits while the last pass fetches what has changed during the one before. So passes go on
// until one is as small as this, or they no longer get much smaller.
constexpr int64_t kSmallPassBytes = int64_t{16} << 20;
constexpr int kMaxPasses = 8;

}  // namespace

Migration::Migration(const Context& context, EpochService& service, wire::Epoch target,
                     std::string map)
    : context_(context), service_(service), target_(std::move(target)) {
  wire::Layouts layouts;
  layouts.set_current(BlockMapJson(service.share().map));
  layouts.set_target(std::move(map));
  layouts.set_source(*context.charter->source);
  layouts_ = std::make_shared<std::string>(layouts.SerializeAsString());
  const wire::Epoch& current = service.epoch();
  for (int index = 0; index < std::max(current.endpoints_size(), target_.endpoints_size());
       ++index) {
    for (const wire::Epoch* epoch : {&current, &target_}) {
      if (index >= epoch->is_present_size() || !epoch->is_present(index)) continue;
      pservers_[context.node.Dial(index, epoch->endpoints(index), false)] = {index};
      break;
    }
  }
  unanswered_ = static_cast<int>(pservers_.size());
}

void Migration::OnOpened(Connection& pserver) {
  context_.node.OpenErrand(pserver);
  pservers_.at(*pserver.line()).connection = &pserver;
  const Charter& charter = *context_.charter;
  const wire::Message message;
  wire::Stage& stage = *message->mutable_stage();
  stage.set_pserver(pserver.peer()->index);
  *stage.mutable_epoch() = service_.epoch();
  stage.set_first_layout(charter.first_layout);
  stage.set_start(charter.start);
  stage.set_seed(charter.seed);
  stage.set_keeps_checkpoints(charter.keeps_checkpoints);
  stage.set_replaces_trainers(charter.replaces_trainers);
  stage.set_job(charter.job);
  pserver.Send(*message, 0, {wire::BytesOf(*layouts_), layouts_});
}

void Migration::OnDialFailed(int line, const std::string& reason) {
  Fail(absl::UnavailableError(
      absl::StrCat("cannot reach pserver ", pservers_.at(line).index, ": ", reason)));
}

void Migration::OnControl(const Connection& pserver, const wire::Control& message) {
  Pserver& known = pservers_.at(*pserver.line());
  absl::Status result = wire::Decode(message.outcome().result());
  if (message.has_refuse()) {
    result = BadInput(wire::Printable(message.refuse().text()));
  } else if (!message.has_outcome() || !std::exchange(known.owes_answer, false)) {
    result = wire::Unexpected(message);
  }
  if (!result.ok()) return Fail(InContext(ProcessId::Pserver(known.index).Name(), result));
  bytes_ += std::clamp<int64_t>(message.outcome().bytes(), 0, wire::kMaxSamples);
  --unanswered_;
}

void Migration::OnGone(const Connection& pserver) {
  Pserver& known = pservers_.at(*pserver.line());
  known.connection = nullptr;
  Fail(absl::UnavailableError(absl::StrCat("pserver ", known.index, " was lost meanwhile")));
}

void Migration::Fail(const absl::Status& failure) {
  if (outcome_) return;
  outcome_ = failure;
  service_.server().ReleaseDones();
  const wire::Message message;
  message->mutable_bye();
  for (const auto& [line, pserver] : std::exchange(pservers_, {})) {
    if (pserver.connection != nullptr) context_.node.Close(*pserver.connection, *message);
    if (pserver.connection == nullptr) context_.node.HangUp(line);
  }
}

void Migration::HangUp() {
  for (const auto& each : std::exchange(pservers_, {})) context_.node.HangUp(each.first);
}

void Migration::Order(State state, const wire::Control& message) {
  state_ = state;
  unanswered_ = static_cast<int>(pservers_.size());
  for (auto& [line, pserver] : pservers_) {
    pserver.owes_answer = true;
    pserver.connection->Send(message);
  }
}

void Migration::Copy(bool is_last) {
  ++passes_;
  earlier_bytes_ = std::exchange(bytes_, 0);
  const wire::Message message;
  message->mutable_copy()->set_is_last(is_last);
  Order(is_last ? State::kLastCopy : State::kCopying, *message);
}

void Migration::Settle() {
  const wire::Message message;
  message->mutable_expect_epoch();
  expecting_.clear();
  for (const coordinator::Trainer& trainer : service_.coordinator()->members().trainers()) {
    trainer.connection->Send(*message);
  }
  message->mutable_settle()->set_step(service_.server().steps());
  Order(State::kSettling, *message);
}

// A trainer takes up a new map while it waits for a step, and one that has finished takes none.
// Unless the job can get over a loss, it does not even stay for another epoch.
absl::Status Migration::CheckTrainingGoesOn() const {
  const server::TrainerTable& trainers = service_.server().trainers();
  const bool has_new_map = target_.layout() != service_.epoch().layout();
  const bool needs_all = has_new_map || !IsResilient(*context_.charter, service_.share().map);
  if (needs_all ? trainers.finished() == 0 : !trainers.all_have_finished()) {
    return absl::OkStatus();
  }
  return absl::CancelledError("a trainer has finished, so the job is about to end");
}

void Migration::Advance() {
  if (outcome_) return;
  if (const absl::Status status = CheckTrainingGoesOn(); !status.ok()) return Fail(status);
  if (unanswered_ > 0) return;
  const coordinator::Coordinator& coordinator = *service_.coordinator();
  server::Server& server = service_.server();
  switch (state_) {
    case State::kStaging:
      return Copy(/*is_last=*/false);
    case State::kCopying:
      if (bytes_ > kSmallPassBytes && passes_ < kMaxPasses &&
          (passes_ == 1 || bytes_ < earlier_bytes_ / 4 * 3)) {
        return Copy(/*is_last=*/false);
      }
      state_ = State::kAwaitsMoment;
      spared_save_ = coordinator.schedule().ordered();
      [[fallthrough]];
    case State::kAwaitsMoment:
      // The end of the epoch breaks a save off. Waiting for later ones too might take for ever.
      if (coordinator.is_writing() && coordinator.schedule().ordered() == spared_save_) return;
      state_ = State::kAwaitsHold;
      return server.HoldNextDones();
    case State::kAwaitsHold:
      if (server.is_holding()) Settle();
      return;
    case State::kSettling:
      return Copy(/*is_last=*/true);
    case State::kLastCopy:
      if (std::ssize(expecting_) == context_.charter->trainers) outcome_ = absl::OkStatus();
  }
}

}  // namespace blockmap::pserver

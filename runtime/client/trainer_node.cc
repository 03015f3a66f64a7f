#include "runtime/client/trainer_node.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "runtime/connection/epochs.h"

namespace blockmap::client {

TrainerNode::TrainerNode(const Settings& settings, BlockMap& map, Buffers& buffers,
                         Reporter& reporter)
    : map_(map),
      rank_(settings.rank),
      buffers_(buffers),
      take_save_request_(settings.take_save_request),
      node_(settings.job, *this, reporter),
      joining_(map, rank_, settings.terms, node_),
      parts_(map, rank_, facts(), node_, buffers),
      watchdog_(map, rank_, node_, joining_, parts_.links, parts_.requests, parts_.steps),
      entry_(map, rank_, node_, joining_, parts_, buffers) {}

absl::Status TrainerNode::Deliver() {
  RETURN_IF_ERROR(parts_.parameters.Deliver());
  parts_.lookups.Deliver();
  return absl::OkStatus();
}

absl::Status TrainerNode::BeginStep(int64_t samples, bool is_counted) {
  RETURN_IF_ERROR(steps().CheckCanBegin(samples));
  checkpoints().OnBeginStep();
  steps().Begin(samples, is_counted, wire::BeginStep::UPDATE);
  return absl::OkStatus();
}

absl::Status TrainerNode::BeginPreview(const PreviewRequest& request) {
  const std::optional<int64_t> samples = request.samples;
  RETURN_IF_ERROR(steps().CheckCanBegin(samples.value_or(1)));
  if (map_.mode != Mode::kSync) return BadInput("only a sync step has a combined gradient");
  RETURN_IF_ERROR(buffers_.MakeRoomForPreviews());
  steps().Begin(samples.value_or(1), samples.has_value(),
                request.is_final ? wire::BeginStep::FINAL_PREVIEW : wire::BeginStep::PREVIEW,
                request.collectives);
  return absl::OkStatus();
}

absl::Status TrainerNode::Pull() {
  RETURN_IF_ERROR(steps().End());
  if (!steps().is_previewing()) parts_.parameters.ForgetTotal();
  gradients().ForgetOffers();
  lookups().ForgetPrefetched();
  return absl::OkStatus();
}

absl::Status TrainerNode::Refresh() {
  RETURN_IF_ERROR(steps().Refresh());
  gradients().ForgetOffers();
  lookups().ForgetPrefetched();
  return absl::OkStatus();
}

absl::Status TrainerNode::AskToWrite() {
  RETURN_IF_ERROR(checkpoints().AskToWrite());
  parts_.points.Forget();
  return absl::OkStatus();
}

void TrainerNode::Ask(std::vector<StoreRequest> requests) {
  lookups().ForgetPrefetched();  // It may write.
  store().Ask(std::move(requests));
}

void TrainerNode::GiveResumePoint(StatePacker::Packed state) {
  checkpoints().EndWriting();
  wire::ResumePoint point;
  point.set_steps(steps().step());
  point.set_reductions(reductions().count());
  point.set_is_in_step(steps().is_in_step());
  parts_.points.Give(std::move(state), point);
}

absl::Status TrainerNode::PrepareToLeave() {
  RETURN_IF_ERROR(steps().CheckBetweenSteps("Close"));
  if (!steps().is_finished()) RETURN_IF_ERROR(steps().Finish(false));
  if (facts().is_resilient) parts_.AskToLeave();
  is_leaving_ = true;
  return absl::OkStatus();
}

absl::Status TrainerNode::Leave() {
  RETURN_IF_ERROR(steps().CheckBetweenSteps("Close"));
  node_.Succeed();
  return absl::OkStatus();
}

void TrainerNode::Abort(const std::string& reason) {
  node_.Fail(absl::AbortedError(absl::StrCat("trainer ", rank_, " failed: ", reason)));
}

void TrainerNode::OnDialFailed(int line, const std::string& reason) {
  const std::optional<int> pserver = joining_.calls().FindLine(line);
  // Whatever has that port now is no pserver of this job.
  if (!pserver || joining_.is_between_epochs()) return joining_.OnNobodyListens(line);
  node_.Fail(
      absl::UnavailableError(absl::StrCat("cannot connect to pserver ", *pserver, " at ",
                                          joining_.calls()[*pserver].endpoint, ": ", reason)));
}

void TrainerNode::OnGone(Connection& pserver) {
  parts_.links.OnGone(pserver);
  joining_.OnGone(pserver);
}

bool TrainerNode::IsOfEpoch(const Connection& pserver) const {
  const int index = pserver.peer()->index;
  return joining_.has_joined() && index < joining_.epoch().is_present_size() &&
         joining_.epoch().is_present(index);
}

bool TrainerNode::CanLose(const Connection& pserver) const {
  return joining_.can_regroup() || switch_ == Switch::kExpected ||
         (joining_.has_joined() && !IsOfEpoch(pserver));
}

void TrainerNode::OnLost(const Connection& pserver, const std::string& why) {
  if (!IsOfEpoch(pserver)) return;
  if (switch_ != Switch::kExpected) connection::ReportEnd(pserver, why, node_.reporter());
  const bool is_silent = pserver.heartbeat().has_missed_two_pings();
  joining_.calls()[pserver.peer()->index].is_suspect = is_silent;
  switch_ = Switch::kNone;
  awaits_notice_ = false;
  entry_.Break();
  // A healthy pserver hangs up too when it has lost a peer, so only a silent one is blamed.
  joining_.Break(is_silent ? why : "");
}

absl::StatusOr<int64_t> TrainerNode::AdmitAttachment(Connection& pserver,
                                                     const Envelope& envelope) {
  if (!IsOfEpoch(pserver)) return 0;
  if (envelope.message.has_state()) {
    return entry_.has_started() ? 0 : checkpoints().max_state_bytes();
  }
  if (envelope.message.has_broadcast()) return broadcasts().max_bytes();
  const Requests::Request* const request =
      parts_.requests.Find(pserver.peer()->index, envelope.request, Requests::Answer::kReply);
  return request != nullptr ? request->max_attachment_bytes : 0;
}

absl::StatusOr<wire::Destination> TrainerNode::PlaceData(Connection& pserver,
                                                         const wire::Header& header) {
  const int index = pserver.peer()->index;
  if (!links().IsAttached(pserver) || header.epoch != links().roster().epoch) {
    return wire::Unexpected(header);
  }
  if (header.kind == wire::Kind::kValues) return parts_.parameters.Place(index, header);
  if (header.kind == wire::Kind::kRows) return lookups().Place(index, header);
  if (header.kind == wire::Kind::kCombined) return previews().Place(index, header);
  return wire::Unexpected(header);
}

absl::Status TrainerNode::OnData(Connection& pserver, const wire::Header& header) {
  if (header.kind == wire::Kind::kRows) {
    parts_.requests.Complete(pserver.peer()->index, header.request, Requests::Answer::kRows);
  }
  return absl::OkStatus();
}

absl::Status TrainerNode::OnControl(Connection& pserver, const Envelope& envelope) {
  const wire::Control& message = envelope.message;
  const int index = pserver.peer()->index;
  if (message.has_ping()) return watchdog_.OnPing(index, message);
  // It begins with the coordinator, once all trainers are leaving and the last save is done.
  if (message.has_bye() && is_leaving_ && facts().is_resilient) {
    node_.Succeed();
    return absl::OkStatus();
  }
  if (!IsOfEpoch(pserver)) {
    if (message.has_bye() && CanLose(pserver)) return absl::OkStatus();
    if (joining_.has_joined() && (message.has_standing() || message.has_welcome())) {
      return absl::OkStatus();
    }
    if (message.has_standing()) return joining_.OnStanding(pserver, message);
    return message.has_welcome() ? joining_.OnWelcome(pserver, message) : wire::Unexpected(message);
  }
  if (message.has_done()) return OnDone(index, message);
  if (message.has_previewed()) return previews().OnPreviewed(index, envelope);
  if (message.has_reply()) return OnReply(index, envelope);
  if (index != joining_.epoch().coordinator()) return wire::Unexpected(message);
  return OnCoordinatorMessage(envelope);
}

absl::Status TrainerNode::OnReply(int pserver, const Envelope& envelope) {
  using Answer = Requests::Answer;
  for (const Answer answer : {Answer::kReply, Answer::kFinished, Answer::kLeaveToWrite}) {
    if (!parts_.requests.Complete(pserver, envelope.request, answer)) continue;
    if (answer == Answer::kReply) store().OnReply(envelope);
    return absl::OkStatus();
  }
  return wire::Unexpected(envelope.message);
}

absl::Status TrainerNode::OnCoordinatorMessage(const Envelope& envelope) {
  const wire::Control& message = envelope.message;
  if (message.has_all_reduce_result()) {
    RETURN_IF_ERROR(reductions().OnResult(envelope));
    const wire::AllReduceResult& result = message.all_reduce_result();
    if (!result.is_for_step()) checkpoints().OnNotice(result.save(), steps().step());
  } else if (message.has_broadcast()) {
    return broadcasts().OnBroadcast(envelope);
  } else if (message.has_state() && !entry_.has_started()) {
    if (message.state().has_point()) entry_.OnRestoredPoint(message.state().point());
    return envelope.attachment ? checkpoints().OnRestoredState(envelope) : absl::OkStatus();
  } else if (message.has_save_notice()) {
    return OnSaveNotice(message);
  } else if (message.has_save_result() &&
             parts_.requests.Complete(links().coordinator(), envelope.request,
                                      Requests::Answer::kSaveResult)) {
    checkpoints().OnSaveResult(message.save_result());
  } else if (message.has_preview_waits()) {
    previews().OnOtherWaits(message.preview_waits());
  } else if (message.has_urge_save()) {
    checkpoints().OnUrge();
  } else if (message.has_all_joined()) {
    watchdog_.OnAllJoined();
  } else if (message.has_in_force()) {
    entry_.OnInForce(message.in_force());
  } else if (message.has_expect_epoch()) {
    switch_ = Switch::kAnnounced;
  } else {
    return wire::Unexpected(message);
  }
  return absl::OkStatus();
}

absl::Status TrainerNode::OnDone(int pserver, const wire::Control& message) {
  const wire::Done& done = message.done();
  if (done.steps() < 0 || done.steps() > wire::kMaxSamples) return wire::Unexpected(message);
  if (!links().is_open()) return entry_.OnDone(pserver, done);
  const bool is_coordinator = pserver == links().coordinator();
  if (!parts_.requests.AwaitsDone(pserver) || (is_coordinator && awaits_notice_) ||
      (links()[pserver].takes_steps && done.steps() != steps().step())) {
    return wire::Unexpected(message);
  }
  parts_.parameters.NoteFigures(done);
  watchdog_.OnDone(pserver);
  if (is_coordinator) switch_ = Switch::kNone;
  if (is_coordinator && facts().keeps_checkpoints) {
    awaits_notice_ = true;
  } else {
    CompleteDone(pserver);
  }
  return absl::OkStatus();
}

absl::Status TrainerNode::OnSaveNotice(const wire::Control& message) {
  if (!links().is_open()) {
    entry_.OnNotice(message.save_notice().save());
    return absl::OkStatus();
  }
  if (!std::exchange(awaits_notice_, false)) return wire::Unexpected(message);
  checkpoints().OnNotice(message.save_notice().save(), steps().step());
  CompleteDone(links().coordinator());
  return absl::OkStatus();
}

void TrainerNode::CompleteDone(int pserver) {
  parts_.requests.CompleteDone(pserver);
  if (!parts_.requests.awaits_any_done()) parts_.parameters.OnComplete();
}

void TrainerNode::OnTick() {
  const SaveRequest request =
      take_save_request_ && entry_.has_started() ? take_save_request_() : SaveRequest::kNone;
  if (request != SaveRequest::kNone) {
    checkpoints().AskForSave(request == SaveRequest::kSaveAndStop).IgnoreError();
  }
  joining_.Tick();
  if (!node_.outcome()) watchdog_.Tick();
}

void TrainerNode::Advance() {
  if (joining_.Advance()) entry_.Join();
  if (!node_.outcome() && entry_.Advance()) watchdog_.OnNewEpoch();
  // The other pservers' Dones have figures of the step that the next epoch's may lack.
  if (switch_ == Switch::kAnnounced && links().is_open() &&
      (steps().is_finished() || !parts_.requests.AwaitsDoneOfOtherThan(links().coordinator()))) {
    switch_ = Switch::kExpected;
    const wire::Message message;
    message->mutable_expect_epoch();
    links().Send(links().coordinator(), *message);
  }
}

}  // namespace blockmap::client

#include "runtime/client/trainer_node.h"

#include "absl/algorithm/container.h"
#include "base/status.h"
#include "runtime/wire/text.h"

namespace blockmap::client {
namespace {

wire::AllReduce::Operation OperationOf(Reduction reduction) {
  if (reduction == Reduction::kSum) return wire::AllReduce::SUM;
  return reduction == Reduction::kMin ? wire::AllReduce::MIN : wire::AllReduce::MAX;
}

}  // namespace

TrainerNode::TrainerNode(const Settings& settings, const BlockMap& map, Buffers& buffers,
                         Reporter& reporter)
    : map_(map),
      rank_(settings.rank),
      buffers_(buffers),
      take_save_request_(settings.take_save_request),
      node_(settings.job, *this, reporter),
      links_(map),
      requests_(node_, links_.size()),
      joining_(map, rank_, settings.terms, node_, links_, buffers),
      steps_(map, facts(), links_, requests_),
      gradients_(map, buffers, links_, steps_),
      parameters_(map, buffers, links_, steps_),
      lookups_(map, buffers, links_, requests_, steps_),
      previews_(map, buffers, links_, requests_, steps_),
      broadcasts_(map, links_, steps_),
      checkpoints_(map, rank_, facts(), links_, requests_, steps_),
      watchdog_(map, rank_, node_, joining_, requests_, steps_) {}

void TrainerNode::Deliver() {
  parameters_.Deliver();
  lookups_.Deliver();
}

absl::Status TrainerNode::BeginStep(int64_t samples, bool is_counted) {
  RETURN_IF_ERROR(steps_.CheckCanBegin(samples));
  checkpoints_.OnBeginStep();
  steps_.Begin(samples, is_counted, wire::BeginStep::UPDATE);
  return absl::OkStatus();
}

absl::Status TrainerNode::BeginPreview(const PreviewRequest& request) {
  const std::optional<int64_t> samples = request.samples;
  RETURN_IF_ERROR(steps_.CheckCanBegin(samples.value_or(1)));
  if (map_.mode != Mode::kSync) return BadInput("only a sync step has a combined gradient");
  RETURN_IF_ERROR(buffers_.MakeRoomForPreviews());
  steps_.Begin(samples.value_or(1), samples.has_value(),
               request.is_final ? wire::BeginStep::FINAL_PREVIEW : wire::BeginStep::PREVIEW,
               request.collectives);
  return absl::OkStatus();
}

absl::Status TrainerNode::Pull() {
  RETURN_IF_ERROR(steps_.End());
  gradients_.ForgetOffers();
  lookups_.ForgetPrefetched();
  return absl::OkStatus();
}

absl::Status TrainerNode::Refresh() {
  RETURN_IF_ERROR(steps_.Refresh());
  gradients_.ForgetOffers();
  lookups_.ForgetPrefetched();
  return absl::OkStatus();
}

void TrainerNode::Ask(const StoreRequest& request) {
  lookups_.ForgetPrefetched();  // It may write.
  const wire::RequestId id =
      requests_.Add({request.pserver, Requests::Answer::kReply, request.max_reply_bytes});
  links_.To(request.pserver).Send(request.message, id, wire::PayloadOf(request.attachment));
}

absl::Status TrainerNode::AllReduce(const std::string& purpose, Reduction reduction,
                                    std::span<double> values) {
  RETURN_IF_ERROR(steps_.CheckBetweenStepsAndUnfinished("AllReduce"));
  const wire::Message message;
  message->mutable_all_reduce()->set_operation(OperationOf(reduction));
  message->mutable_all_reduce()->set_purpose(purpose.substr(0, wire::kMaxPurposeBytes));
  return SendAllReduce(message, values);
}

absl::Status TrainerNode::SumOverStep(std::span<double> values) {
  if (map_.mode != Mode::kSync) return BadInput("only sync trainers share a step");
  if (!steps_.is_in_step()) RETURN_IF_ERROR(steps_.CheckBetweenStepsAndUnfinished("SumOverStep"));
  const wire::Message message;
  message->mutable_all_reduce()->set_purpose("the totals of a loss");
  message->mutable_all_reduce()->set_step(steps_.step() + (steps_.is_in_step() ? 0 : 1));
  return SendAllReduce(message, values);
}

absl::Status TrainerNode::SendAllReduce(const wire::Message& message, std::span<double> values) {
  if (std::ssize(values) > wire::kMaxReducedValues) {
    return BadInput("trainers can combine up to ", wire::kMaxReducedValues,
                    " values at a time, not ", values.size());
  }
  message->mutable_all_reduce()->mutable_values()->Add(values.begin(), values.end());
  reduced_ = values;
  links_.To(0).Send(*message, requests_.Add({0, Requests::Answer::kAllReduceResult}));
  return absl::OkStatus();
}

absl::Status TrainerNode::PrepareToLeave() {
  RETURN_IF_ERROR(steps_.CheckBetweenSteps("Close"));
  return steps_.is_finished() ? absl::OkStatus() : steps_.Finish(false);
}

absl::Status TrainerNode::Leave() {
  RETURN_IF_ERROR(steps_.CheckBetweenSteps("Close"));
  node_.Succeed();
  return absl::OkStatus();
}

void TrainerNode::Abort(const std::string& reason) {
  node_.Fail(absl::AbortedError(absl::StrCat("trainer ", rank_, " failed: ", reason)));
}

void TrainerNode::OnDialFailed(int pserver, const std::string& reason) {
  node_.Fail(absl::UnavailableError(
      absl::StrCat("cannot connect to ", wire::PserverName(map_, pserver), ": ", reason)));
}

absl::StatusOr<int64_t> TrainerNode::AdmitAttachment(Connection& pserver,
                                                     const Envelope& envelope) {
  if (envelope.message.has_state()) return has_started_ ? 0 : checkpoints_.max_state_bytes();
  if (envelope.message.has_broadcast()) return broadcasts_.max_bytes();
  const Requests::Request* const request =
      requests_.Find(pserver.peer()->index, envelope.request, Requests::Answer::kReply);
  return request != nullptr ? request->max_attachment_bytes : 0;
}

absl::StatusOr<wire::Destination> TrainerNode::PlaceData(Connection& pserver,
                                                         const wire::Header& header) {
  const int index = pserver.peer()->index;
  if (header.epoch != links_[index].epoch) return wire::Unexpected(header);
  if (header.kind == wire::Kind::kValues) return parameters_.Place(index, header);
  if (header.kind == wire::Kind::kRows) return lookups_.Place(index, header);
  if (header.kind == wire::Kind::kCombined) return previews_.Place(index, header);
  return wire::Unexpected(header);
}

absl::Status TrainerNode::OnData(Connection& pserver, const wire::Header& header) {
  if (header.kind == wire::Kind::kRows) {
    requests_.Complete(pserver.peer()->index, header.request, Requests::Answer::kRows);
  }
  return absl::OkStatus();
}

absl::Status TrainerNode::OnControl(Connection& pserver, const Envelope& envelope) {
  const wire::Control& message = envelope.message;
  const int index = pserver.peer()->index;
  if (message.has_done()) return OnDone(index, message);
  if (message.has_previewed()) return previews_.OnPreviewed(index, envelope);
  if (message.has_ping()) return watchdog_.OnPing(index, message);
  if (message.has_welcome()) return joining_.OnWelcome(pserver, message);
  if (message.has_reply() &&
      requests_.Complete(index, envelope.request, Requests::Answer::kReply)) {
    reply_ = {envelope.attachment, message.reply().next_shard()};
    return absl::OkStatus();
  }
  return index == 0 ? OnCoordinatorMessage(envelope) : wire::Unexpected(message);
}

absl::Status TrainerNode::OnCoordinatorMessage(const Envelope& envelope) {
  const wire::Control& message = envelope.message;
  if (message.has_all_reduce_result()) return OnAllReduceResult(envelope);
  if (message.has_broadcast()) return broadcasts_.OnBroadcast(envelope);
  if (message.has_state() && awaits_notice_ && !has_started_) {
    return checkpoints_.OnRestoredState(envelope);
  }
  if (message.has_save_notice() && std::exchange(awaits_notice_, false)) {
    checkpoints_.OnNotice(message.save_notice().save());
    CompleteDone(0);
  } else if (message.has_save_result() &&
             requests_.Complete(0, envelope.request, Requests::Answer::kSaveResult)) {
    checkpoints_.OnSaveResult(message.save_result());
  } else if (message.has_preview_waits()) {
    previews_.OnOtherWaits(message.preview_waits());
  } else if (message.has_urge_save()) {
    checkpoints_.OnUrge();
  } else if (message.has_all_joined()) {
    watchdog_.OnAllJoined();
  } else {
    return wire::Unexpected(message);
  }
  return absl::OkStatus();
}

absl::Status TrainerNode::OnDone(int pserver, const wire::Control& message) {
  if (!joining_.is_done() || !requests_.AwaitsDone(pserver) || (pserver == 0 && awaits_notice_)) {
    return wire::Unexpected(message);
  }
  RETURN_IF_ERROR(parameters_.OnDone(pserver, message));
  watchdog_.OnDone(pserver);
  if (pserver == 0 && facts().keeps_checkpoints) {
    awaits_notice_ = true;
  } else {
    CompleteDone(pserver);
  }
  return absl::OkStatus();
}

void TrainerNode::CompleteDone(int pserver) {
  requests_.CompleteDone(pserver);
  if (requests_.awaits_any_done() || std::exchange(has_started_, true)) return;
  const absl::StatusOr<int64_t> step = parameters_.FirstStep(rank_);
  if (!step.ok()) return node_.Fail(step.status());
  steps_.StartAt(*step);
  checkpoints_.OnFirstValues();
}

absl::Status TrainerNode::OnAllReduceResult(const Envelope& envelope) {
  const wire::AllReduceResult& result = envelope.message.all_reduce_result();
  if (result.values_size() != (result.is_complete() ? std::ssize(reduced_) : 0) ||
      !requests_.Complete(0, envelope.request, Requests::Answer::kAllReduceResult)) {
    return wire::Unexpected(envelope.message);
  }
  absl::c_copy(result.values(), reduced_.begin());
  has_reduced_ = result.is_complete();
  if (!result.is_for_step()) checkpoints_.OnNotice(result.save());
  return absl::OkStatus();
}

void TrainerNode::OnTick() {
  const SaveRequest request =
      take_save_request_ && has_started_ ? take_save_request_() : SaveRequest::kNone;
  if (request != SaveRequest::kNone) {
    checkpoints_.AskForSave(request == SaveRequest::kSaveAndStop).IgnoreError();
  }
  watchdog_.Tick();
}

}  // namespace blockmap::client

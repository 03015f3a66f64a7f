#include "runtime/pserver/staging.h"

#include <string>
#include <utility>

#include "base/status.h"
#include "plan/map_json.h"
#include "runtime/connection/epochs.h"

namespace blockmap::pserver {

absl::Status Staging::OnStage(Connection& coordinator, const Envelope& envelope,
                              server::Server* serving) {
  const wire::Stage& stage = envelope.message.stage();
  if (stage.pserver() != context_.settings.index) {
    return BadInput("it is pserver ", context_.settings.index, ", not ", stage.pserver(),
                    "; start it with that --index");
  }
  if (context_.charter && context_.charter->first_layout != stage.first_layout()) {
    return BadInput("it belongs to another job");
  }
  Discard();
  coordinator_ = &coordinator;
  epoch_ = stage.epoch();
  serving_ = serving;
  if (serving != nullptr) serving->source().Open();
  order_ = Order::kStage;
  BackgroundExecutor& background = *context_.settings.background;
  background.Run([this, &background, stage, layouts = envelope.attachment, attempt = attempt_,
                  is_member = serving != nullptr, charter = context_.charter] {
    const auto made = std::make_shared<absl::StatusOr<Made>>(
        Catching([&] { return Make(stage, layouts->bytes(), is_member, charter); }));
    background.Post([this, made, attempt] {
      if (attempt == attempt_) OnMade(std::move(*made));
    });
  });
  return absl::OkStatus();
}

absl::StatusOr<Staging::Made> Staging::Make(const wire::Stage& stage, wire::Bytes layouts,
                                            bool is_member,
                                            const std::optional<Charter>& charter) const {
  wire::Layouts given;
  if (!given.ParseFromArray(layouts.data(), static_cast<int>(layouts.size()))) {
    return BadInput("the maps are malformed");
  }
  Made made;
  ASSIGN_OR_RETURN(made.current, ParseBlockMap(given.current()));
  ASSIGN_OR_RETURN(BlockMap target, ParseBlockMap(given.target()));
  if (!connection::IsWellFormed(stage.epoch(), target.trainers) ||
      stage.epoch().endpoints_size() != std::ssize(made.current.pservers) ||
      made.current.model_fingerprint != target.model_fingerprint ||
      made.current.variables.size() != target.variables.size() ||
      made.current.persistables.size() != target.persistables.size()) {
    return BadInput("the new map is not of the job's model");
  }
  made.charter =
      charter.value_or(Charter{stage.first_layout(), target.trainers, stage.start(), stage.seed(),
                               stage.keeps_checkpoints(), stage.replaces_trainers(), stage.job(),
                               std::make_shared<std::string>(std::move(*given.mutable_source()))});
  const bool is_resize = target.fingerprint != made.current.fingerprint;
  if (context_.settings.index >= std::ssize(target.pservers) || (is_member && !is_resize))
    return made;
  ASSIGN_OR_RETURN(made.share,
                   context_.settings.make_share(std::move(target), made.charter, is_resize));
  made.share->map_json = std::move(*given.mutable_target());
  return made;
}

void Staging::OnMade(absl::StatusOr<Made> made) {
  if (!made.ok()) return Answer(made.status());
  if (!context_.charter) context_.charter = std::move(made->charter);
  share_ = std::move(made->share);
  if (share_ != nullptr) {
    share_->SetSharesMemory(true);
    filler_ =
        std::make_unique<server::ShardFiller>(context_.node, *share_->shard, made->current, epoch_);
  }
  Answer(0);
}

void Staging::Answer(const absl::StatusOr<int64_t>& bytes) {
  order_ = Order::kNone;
  const wire::Message message;
  wire::Encode(bytes.status(), *message->mutable_outcome()->mutable_result());
  message->mutable_outcome()->set_bytes(bytes.value_or(0));
  coordinator_->Send(*message);
}

bool Staging::Has(const Connection& connection) const {
  return &connection == coordinator_ || (connection.line() && HasLine(*connection.line()));
}

void Staging::OnDialFailed(const std::string& reason) {
  filler_->Fail(absl::UnavailableError("cannot reach a pserver that has its values: " + reason));
}

absl::Status Staging::OnControl(Connection& connection, const Envelope& envelope) {
  const wire::Control& message = envelope.message;
  if (&connection != coordinator_) {
    filler_->OnControl(connection, envelope);
  } else if (message.has_bye()) {
    Discard();
  } else if (message.has_settle() && order_ == Order::kNone) {
    order_ = Order::kSettle;
    step_ = message.settle().step();
  } else if (message.has_copy() && order_ == Order::kNone && !expects_epoch_) {
    order_ = Order::kCopy;
    expects_epoch_ = message.copy().is_last();
    if (filler_ != nullptr) filler_->StartPass(expects_epoch_);
  } else {
    return wire::Unexpected(message);
  }
  return absl::OkStatus();
}

void Staging::OnGone(const Connection& connection) {
  if (&connection != coordinator_) {
    return filler_->Fail(absl::UnavailableError("it has lost a pserver that has its values"));
  }
  coordinator_ = nullptr;
  // That is how the epoch ends, once every pserver has made its last copy.
  if (!expects_epoch_ || order_ != Order::kNone) Discard();
}

void Staging::Advance() {
  if (order_ == Order::kSettle && (serving_ == nullptr || serving_->HasSettled(step_))) Answer(0);
  if (order_ == Order::kCopy) {
    const std::optional<absl::StatusOr<int64_t>> result =
        filler_ != nullptr ? filler_->result() : absl::StatusOr<int64_t>(0);
    if (!result) return;
    is_filled_ = expects_epoch_ && result->ok();
    if (is_filled_) StopFilling();
    Answer(*result);
  }
  if (expects_epoch_ && serving_ != nullptr && serving_->steps() > step_) Discard();
}

void Staging::StopFilling() {
  if (filler_ == nullptr) return;
  std::unique_ptr<server::ShardFiller> filler = std::move(filler_);
  filler->Stop();
  leftovers_.Add(std::move(filler));
}

std::unique_ptr<Share> Staging::TakeFilled() {
  is_filled_ = false;
  return std::move(share_);
}

void Staging::OnBreak() {
  serving_ = nullptr;
  if (!expects_epoch_ || order_ != Order::kNone) return Discard();
  if (coordinator_ != nullptr) context_.node.Drop(*coordinator_);
}

void Staging::Discard() {
  ++attempt_;
  order_ = Order::kNone;
  expects_epoch_ = is_filled_ = false;
  if (serving_ != nullptr) std::exchange(serving_, nullptr)->source().Close();
  if (coordinator_ != nullptr) context_.node.Drop(*std::exchange(coordinator_, nullptr));
  StopFilling();
  if (share_ != nullptr) leftovers_.Add(std::move(share_));
}

}  // namespace blockmap::pserver

#include "runtime/pserver/migrations.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/map_json.h"
#include "runtime/connection/epochs.h"

namespace blockmap::pserver {

EpochService* Migrations::Coordinating() const {
  EpochService* const service = membership_.service();
  const bool coordinates = membership_.is_in_force() && service->coordinator() != nullptr &&
                           service->server().is_serving() &&
                           service->server().trainers().all_have_joined();
  return coordinates ? service : nullptr;
}

void Migrations::DropIfStale() {
  const EpochService* const service = Coordinating();
  const uint32_t epoch = service != nullptr ? service->epoch().number() : 0;
  if (std::exchange(epoch_, epoch) == epoch) return;
  for (const auto& each : std::exchange(scouts_, {})) context_.node.HangUp(each.first);
  found_.clear();
  next_scouting_ = {};
  if (migration_) std::exchange(migration_, nullptr)->HangUp();
  if (asker_ && *asker_ != nullptr) context_.node.Drop(**asker_);
  asker_.reset();
}

absl::Status Migrations::OnResize(Connection& asker, const Envelope& envelope) {
  DropIfStale();
  EpochService* const service = Coordinating();
  if (service == nullptr || migration_ || envelope.message.resize().epoch() != epoch_) {
    return BadInput("the job has changed meanwhile; try again");
  }
  const BlockMap& current = service->share().map;
  if (current.mode != Mode::kSync) return BadInput("a job with --mode async cannot be resized");
  wire::Layouts layouts;
  const wire::Bytes bytes = wire::BytesOf(envelope.attachment);
  if (!layouts.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) {
    return wire::Unexpected(envelope.message);
  }
  ASSIGN_OR_RETURN(const BlockMap map, ParseBlockMap(layouts.target()));
  if (map.trainers != current.trainers || map.replicas != current.replicas) {
    return BadInput("the new map has other counts of trainers or replicas");
  }
  wire::Epoch target = connection::FirstEpochOf(map);
  target.set_number(epoch_ + 1);
  target.mutable_trainer_steps()->Resize(map.trainers, 0);
  target.set_coordinator(service->epoch().coordinator() < target.endpoints_size()
                             ? service->epoch().coordinator()
                             : 0);
  const size_t count = current.pservers.size();
  target.set_reason(count == map.pservers.size()
                        ? "the blocks were balanced anew"
                        : absl::StrCat("resized from ", count, " to ",
                                       Counted(std::ssize(map.pservers), "pserver")));
  for (int index = 0; index < std::min(target.endpoints_size(), service->epoch().endpoints_size());
       ++index) {
    if (service->epoch().is_present(index) &&
        target.endpoints(index) != service->epoch().endpoints(index)) {
      return BadInput("pserver ", index, " is at ", service->epoch().endpoints(index),
                      ", and must stay there");
    }
  }
  asker_ = asker.handle();
  migration_ = std::make_unique<Migration>(context_, *service, std::move(target),
                                           std::move(*layouts.mutable_target()));
  return absl::OkStatus();
}

void Migrations::Refill(EpochService& service) {
  wire::Epoch target = service.epoch();
  const std::vector<int> back(found_.begin(), found_.end());
  found_.clear();
  for (const int pserver : back) target.set_is_present(pserver, true);
  target.clear_drops_living();
  target.set_reason(absl::StrCat(back.size() == 1 ? "pserver " : "pservers ", IndexRanges(back),
                                 back.size() == 1 ? " is back" : " are back"));
  migration_ = std::make_unique<Migration>(context_, service, std::move(target),
                                           BlockMapJson(service.share().map));
}

void Migrations::OnOpened(Connection& pserver) {
  DropIfStale();
  const int line = *pserver.line();
  if (migration_ && migration_->HasLine(line)) return migration_->OnOpened(pserver);
  if (scouts_.erase(line) > 0) found_.insert(pserver.peer()->index);
  context_.node.Drop(pserver);
}

void Migrations::OnDialFailed(int line, const std::string& reason) {
  DropIfStale();
  if (migration_ && migration_->HasLine(line)) migration_->OnDialFailed(line, reason);
  if (scouts_.erase(line) > 0) next_scouting_ = context_.node.now() + context_.node.ping_period();
  context_.node.HangUp(line);
}

void Migrations::OnControl(const Connection& pserver, const wire::Control& message) {
  DropIfStale();
  if (migration_) migration_->OnControl(pserver, message);
}

void Migrations::OnGone(const Connection& pserver) {
  if (Coordinating() == nullptr || Coordinating()->epoch().number() != epoch_) return;
  if (migration_ && migration_->HasLine(*pserver.line())) migration_->OnGone(pserver);
}

void Migrations::OnTick() {
  DropIfStale();
  const EpochService* const service = Coordinating();
  if (service == nullptr || migration_ || context_.node.now() < next_scouting_ ||
      service->server().trainers().all_have_finished()) {
    return;
  }
  const wire::Epoch& epoch = service->epoch();
  for (int pserver = 0; pserver < epoch.is_present_size(); ++pserver) {
    if (epoch.is_present(pserver) || found_.contains(pserver) ||
        std::ranges::any_of(scouts_, [&](const auto& each) { return each.second == pserver; })) {
      continue;
    }
    scouts_[context_.node.Dial(pserver, epoch.endpoints(pserver))] = pserver;
  }
}

void Migrations::End(const absl::Status& failure) {
  migration_.reset();
  connection::Node& node = context_.node;
  if (const std::shared_ptr<Connection*> asker = std::exchange(asker_, nullptr)) {
    node.reporter().Info(absl::StrCat("the resize has failed: ", failure.message()));
    if (*asker != nullptr) node.Reject(**asker, failure);
    return;
  }
  next_scouting_ = node.now() + node.ping_period();
  if (absl::IsCancelled(failure) || std::exchange(has_warned_, true)) return;
  node.reporter().Warning(
      absl::StrCat("cannot fill a pserver that is back, and will try again: ", failure.message()));
}

void Migrations::Advance() {
  DropIfStale();
  EpochService* const service = Coordinating();
  if (service == nullptr) return;
  if (!migration_ && !found_.empty()) Refill(*service);
  if (!migration_) return;
  if (asker_ && *asker_ == nullptr) migration_->Fail(absl::CancelledError("it was called off"));
  migration_->Advance();
  if (!migration_->outcome()) return;
  if (const absl::Status outcome = *migration_->outcome(); !outcome.ok()) {
    End(outcome);
    return service->Advance();
  }
  has_warned_ = false;
  membership_.Break(migration_->target());
  DropIfStale();
}

}  // namespace blockmap::pserver

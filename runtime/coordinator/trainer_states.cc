#include "runtime/coordinator/trainer_states.h"

#include <algorithm>

#include "base/status.h"

namespace blockmap::coordinator {

TrainerStates::TrainerStates(const BlockMap& map)
    : limits_(StateLimitsOf(map)),
      needs_frozen_(
          std::ranges::count(map.persistables, PersistableClass::kFrozen, &Persistable::kind) >
          std::ranges::count_if(map.variables, &Variable::frozen)),
      own_(map.trainers) {}

void TrainerStates::Restore(const checkpoint::JobRecord& job) {
  frozen_ = job.frozen;
  own_ = job.trainers;
}

absl::StatusOr<bool> TrainerStates::Take(int rank, const Envelope& envelope) {
  const wire::TrainerState& given = envelope.message.state();
  if (given.position() < 0 || given.position() > wire::kMaxSamples) {
    return wire::Unexpected(envelope.message);
  }
  ASSIGN_OR_RETURN(TensorFile state,
                   TensorFile::FromMemory(wire::BytesOf(envelope.attachment), envelope.attachment,
                                          limits_.header_bytes));
  if (given.is_frozen()) {
    frozen_ = std::move(state);
    return true;
  }
  checkpoint::TrainerRecord& kept = own_[rank];
  const bool differs =
      given.position() != kept.position || !std::ranges::equal(state.bytes(), kept.state.bytes());
  kept = {.state = std::move(state), .position = given.position()};
  return differs;
}

void TrainerStates::SendTo(const Trainer& trainer) const {
  const auto send = [&](const TensorFile& file, bool is_frozen, int64_t position) {
    if (file.bytes().empty()) return;
    const wire::Message message;
    message->mutable_state()->set_is_frozen(is_frozen);
    message->mutable_state()->set_position(position);
    trainer.connection->Send(*message, 0, {file.bytes(), std::make_shared<TensorFile>(file)});
  };
  if (trainer.lacks_frozen) send(frozen_, true, 0);
  if (trainer.lacks_own) send(own_[trainer.rank].state, false, own_[trainer.rank].position);
}

checkpoint::JobRecord TrainerStates::RecordOf(int64_t step, const Members& members) const {
  checkpoint::JobRecord job = {step, own_, frozen_};
  for (const Trainer& trainer : members.trainers()) {
    job.trainers[trainer.rank].steps = trainer.status.steps();
  }
  return job;
}

}  // namespace blockmap::coordinator

#include "runtime/coordinator/save_notices.h"

#include "runtime/wire/text.h"

namespace blockmap::coordinator {

void SaveNotices::OnGone(int rank) {
  sent_notices_[rank] = 0;
  awaiting_.erase(rank);
}

void SaveNotices::Notify(const Trainer& trainer) {
  int64_t& sent = sent_notices_[trainer.rank];
  for (; trainer.connection != nullptr && sent < trainer.status.dones(); ++sent) {
    if (sent == 0) saves_.states().SendTo(trainer);
    // A new process first learns of the last save that it is no part of. Its mark lets a server go
    // on that has seen it join before that save's order.
    const wire::Message message;
    const bool is_new = sent == 0 && trainer.lacks_frozen;
    message->mutable_save_notice()->set_save(is_new ? schedule_.ordered()
                                                    : schedule_.SaveToTell(trainer));
    trainer.connection->Send(*message);
  }
}

void SaveNotices::Advance() {
  for (const int rank : changed_) Notify(members_.trainers()[rank]);
  changed_.clear();
  if (saves_.is_writing()) return;
  std::erase_if(awaiting_, [&](const auto& each) {
    const Trainer& trainer = members_.trainers()[each.first];
    if (schedule_.IsAwaitedBy(trainer)) return false;
    const wire::Message message;
    message->mutable_save_result()->set_failure(wire::Shortened(saves_.failure().message()));
    message->mutable_save_result()->set_save(schedule_.SaveToTell(trainer));
    trainer.connection->Send(*message, each.second);
    return true;
  });
}

}  // namespace blockmap::coordinator

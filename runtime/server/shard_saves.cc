#include "runtime/server/shard_saves.h"

#include <algorithm>

#include "runtime/wire/text.h"

namespace blockmap::server {

bool ShardSaves::IsAwaitedBy(const TrainerSlot& slot) const {
  // A later save may be cancelled before this pserver has taken the one that is ordered.
  if (order_.save() > taken_ && slot.mark >= order_.save()) return true;
  return slot.mark > std::max(taken_, cancelled_);
}

absl::Status ShardSaves::TakeOrder(const wire::Control& message) {
  const wire::SaveShard& order = message.save_shard();
  if (!is_enabled() || owes_shard() || order.save() <= taken_ || order.step() < 0 ||
      order.revision() < 0) {
    return wire::Unexpected(message);
  }
  order_ = order;
  return absl::OkStatus();
}

absl::Status ShardSaves::TakeCancellation(const wire::Control& message) {
  if (message.cancel_save().save() <= order_.save()) return wire::Unexpected(message);
  cancelled_ = message.cancel_save().save();
  return absl::OkStatus();
}

void ShardSaves::Abandon() {
  order_.Clear();
  if (!is_writing_) {
    is_paused_ = false;
  } else if (!std::exchange(is_abandoned_, true)) {
    files_->Cancel();
  }
}

void ShardSaves::Unpause() {
  if (!is_paused_ || (order_.is_last() && !is_abandoned_)) return;
  is_paused_ = false;
  pause_ = host_.node.now() - taken_at_;
}

void ShardSaves::TakeShardIfDue() {
  const auto has_marked = [&](const TrainerSlot& slot) {
    const bool is_away = !slot.has_joined() && host_.map().mode == Mode::kAsync;
    return is_away || slot.is_finished || slot.mark >= order_.save();
  };
  if (order_.save() <= taken_ || is_writing_ || !std::ranges::all_of(trainers_.slots(), has_marked))
    return;
  taken_ = order_.save();
  is_paused_ = is_writing_ = true;
  taken_at_ = host_.node.now();
  background_->Run(
      [this, order = order_, duty = ShardFiles::Duty{order_.job_token(), host_.roster}] {
        const absl::Status result = Catching([&] {
          return files_->Save(
              {order.step(), order.revision()}, order.is_last(),
              [this] { background_->Post([this] { Unpause(); }); }, duty);
        });
        background_->Post([this, result] {
          Unpause();
          is_writing_ = false;
          if (std::exchange(is_abandoned_, false)) return files_->Uncancel();
          const wire::Message message;
          wire::Encode(result, *message->mutable_shard_saved()->mutable_result());
          message->mutable_shard_saved()->set_pause_nanoseconds(pause_.count());
          host_.TellCoordinator(*message);
        });
      });
}

void ShardSaves::AskForSave(bool and_stop, const std::string& reason) const {
  if (trainers_.all_have_finished()) return;  // The last save is coming anyway.
  const wire::Message message;
  message->mutable_ask_save()->set_and_stop(and_stop);
  message->mutable_ask_save()->set_reason(wire::Shortened(reason));
  host_.TellCoordinator(*message);
}

}  // namespace blockmap::server

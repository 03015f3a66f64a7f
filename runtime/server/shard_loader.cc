#include "runtime/server/shard_loader.h"

namespace blockmap::server {

absl::Status ShardLoader::Load(const wire::Control& message) {
  if (files_ == nullptr || state_ == State::kLoading || has_started() ||
      !wire::Load::Source_IsValid(message.load().source())) {
    return wire::Unexpected(message);
  }
  state_ = State::kLoading;
  source_ = message.load().source();
  background_->Run([this, order = message.load()] {
    background_->Post([this, loaded = Catching([&] { return files_->Load(order); })] {
      state_ = loaded.ok() ? State::kLoaded : State::kWaiting;
      const wire::Message answer;
      wire::Encode(loaded.status(), *answer->mutable_loaded()->mutable_result());
      if (loaded.ok()) {
        job_ = loaded->job;
        is_of_changed_model_ = loaded->is_of_changed_model;
        answer->mutable_loaded()->set_checksum(loaded->identity);
      }
      host_.TellCoordinator(*answer);
    });
  });
  return absl::OkStatus();
}

absl::StatusOr<checkpoint::JobRecord> ShardLoader::Start(const wire::Control& message) {
  if (state_ != (files_ == nullptr ? State::kWaiting : State::kLoaded)) {
    return wire::Unexpected(message);
  }
  if (files_ == nullptr) {
    state_ = State::kServing;
    return checkpoint::JobRecord();
  }
  state_ = State::kMovingToDevice;
  scheduler_.Submit(
      StoreTask::Access::kWrite, [this] { return host_.shard.MoveToDevice(); },
      [this](const absl::Status& result) {
        if (!result.ok()) return host_.Fail(result);
        state_ = State::kServing;
      });
  return std::move(job_);
}

}  // namespace blockmap::server

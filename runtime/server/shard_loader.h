// Gives a server its first values. With checkpoints, it loads what the coordinator names, perhaps
// several times. In any job where all pservers know the coordinator, it then waits for the word to
// start, so no value is served until all have theirs.
#pragma once

#include <functional>
#include <optional>

#include "runtime/job/background.h"
#include "runtime/server/host.h"
#include "runtime/server/shard_files.h"
#include "runtime/server/store_scheduler.h"

namespace blockmap::server {

class ShardLoader {
 public:
  // The references must outlive it. Without checkpoints the pointers are null, and the shard has
  // its values already.
  ShardLoader(const Host& host, StoreScheduler& scheduler, ShardFiles* files,
              BackgroundExecutor* background, bool awaits_start)
      : host_(host),
        scheduler_(scheduler),
        files_(files),
        background_(background),
        state_(awaits_start ? State::kWaiting : State::kServing) {}

  bool has_started() const { return state_ >= State::kMovingToDevice; }
  bool is_serving() const { return state_ == State::kServing; }
  bool is_of_changed_model() const { return is_of_changed_model_; }
  bool is_from_checkpoint() const { return source_ != wire::Load::STARTUP_PROGRAM; }

  absl::Status Load(const wire::Control& message);
  // Returns the counts of steps that the job goes on from.
  absl::StatusOr<checkpoint::JobRecord> Start(const wire::Control& message);

 private:
  enum class State { kWaiting, kLoading, kLoaded, kMovingToDevice, kServing };

  const Host& host_;
  StoreScheduler& scheduler_;
  ShardFiles* const files_;
  BackgroundExecutor* const background_;
  State state_;
  wire::Load::Source source_ = wire::Load::STARTUP_PROGRAM;
  checkpoint::JobRecord job_;
  bool is_of_changed_model_ = false;
};

}  // namespace blockmap::server

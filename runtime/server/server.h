// Serves one pserver's blocks: takes trainers' steps, applies them, and answers. What concerns the
// whole job is the coordinator's, with which it talks by messages wherever that runs.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "runtime/server/block_source.h"
#include "runtime/server/previews.h"
#include "runtime/server/shard_loader.h"
#include "runtime/server/step_log.h"
#include "runtime/server/trainer_frames.h"
#include "runtime/server/value_sender.h"

namespace blockmap::server {

struct ServerSettings {
  int index = 0;
  std::optional<int64_t> staleness;
  int64_t slice_elements = 0;  // How much to update before answering and looking up rows again.
  bool has_init_file = false;
  bool awaits_start = false;  // From the coordinator.
  bool is_resilient = false;  // The job can get over the loss of a process.
  bool is_filled = false;     // A migration has filled the shard, so it waits for an epoch.
  RowProfile* profile = nullptr;
  // With checkpoints, and else null. The files then give the shard its values.
  ShardFiles* files = nullptr;
  BackgroundExecutor* background = nullptr;
};

class Server {
 public:
  // The references must outlive it. The shard's map has the job's endpoints and trainer count.
  Server(const ServerSettings& settings, connection::Node& node, update::Shard& shard,
         PserverLog& log, Trace& trace);

  // Null once it is gone.
  void set_coordinator(wire::Channel* coordinator) { host_.coordinator = coordinator; }
  absl::Status OnCoordinatorMessage(const wire::Control& message);

  TrainerTable& trainers() { return trainers_; }
  const TrainerTable& trainers() const { return trainers_; }
  TrainerFrames& frames() { return frames_; }
  void OnTrainerJoined(Connection& trainer, const wire::Join& join);
  void OnTrainerGone(Connection& trainer);

  // Follows every event.
  void Advance();
  // Brings the coordinator up to date, as Advance also does.
  void ReportTrainers();
  connection::Task* TakeTask();
  // Once the process's threads have stopped.
  void FlushLog() { log_.Flush(); }

  // The epoch is over, and so is every connection. A step that is committed is still applied. The
  // coordinator's next Start settles any other, and trainers can join once that is done.
  void Suspend();
  bool is_suspended() const { return state_ != State::kInEpoch; }
  void Describe(wire::Standing& standing) const;
  bool is_idle() const { return scheduler_.is_idle() && !saves_.is_writing(); }

  // For a migration: the Dones of the next step wait, and so every trainer does.
  void HoldNextDones() { hold_ = Hold::kWanted; }
  bool is_holding() const { return hold_ == Hold::kHolding; }
  void ReleaseDones() { hold_ = Hold::kNone; }
  // Whether it has applied that step, or takes none, and nothing is writing to the blocks.
  bool HasSettled(int64_t step) const;
  BlockSource& source() { return source_; }
  // Runs `read` while no other task does, and then `then` within an event.
  void RunAlone(std::function<absl::Status()> read, std::function<void(const absl::Status&)> then) {
    scheduler_.Submit(StoreTask::Access::kWrite, std::move(read), std::move(then));
  }

  const Roster& roster() const { return host_.roster; }
  int64_t steps() const { return steps_; }
  bool is_serving() const { return loader_.is_serving(); }
  bool is_between_steps() const { return stepping_.empty(); }
  bool awaits_totals() const { return updater_.awaits_totals(); }
  std::optional<StepPolicy::Pace> pace() const { return policy_->pace(); }
  const ShardSaves& saves() const { return saves_; }
  // When it last got on: by starting, by a step, or by the last trainer's finishing.
  Duration last_progress() const { return last_progress_; }

 private:
  enum class State { kInEpoch, kSuspended, kResuming };
  enum class Hold { kNone, kWanted, kHolding };

  absl::Status Start(const wire::Control& message);
  absl::Status Resume(const wire::Control& message);
  void TakeSteps();
  std::span<TrainerSlot* const> CommittedSlots() const;
  void NoteProgress();
  // Returns whether the step has ended.
  bool EndStepIfApplied();
  void StopIfATableIsFull();
  void Halt(const absl::Status& failure);
  void ReleaseWaitingTrainers();
  void AllowWrite(TrainerSlot& slot);

  const ServerSettings settings_;
  Host host_;
  TrainerTable trainers_{host_};
  StoreScheduler scheduler_;
  ShardLoader loader_;
  ShardSaves saves_;
  const std::unique_ptr<StepPolicy> policy_;
  ValueSender values_{host_, trainers_, scheduler_};
  Updater updater_;
  Previews previews_{host_, trainers_, scheduler_};
  StoreRequests requests_{host_, scheduler_};
  TrainerFrames frames_;
  StepLog log_;
  BlockSource source_{host_, scheduler_};
  const bool takes_steps_;
  State state_;
  Hold hold_ = Hold::kNone;
  bool has_counts_;  // Of steps. A shard that was filled learns them from its first epoch.

  int64_t steps_ = 0;
  std::vector<TrainerSlot*> stepping_;  // Whose step is being applied.
  bool has_stepped_ = false;
  bool has_seen_all_finish_ = false;
  bool has_asked_to_stop_ = false;
  bool is_halted_ = false;
  Duration last_progress_{};
};

}  // namespace blockmap::server

// A pserver's side of the protocol: who may come in (members.cc) and who may be missing
// (absences.cc), the first values (start.cc), the steps (steps.cc) and how async ones are agreed
// on (commits.cc), what trainers do between them (interludes.cc) and checkpoints (saves.cc).
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "runtime/job/options.h"
#include "runtime/job/save_signals.h"
#include "runtime/metrics/trace.h"
#include "runtime/server/errands.h"
#include "runtime/server/prepared_steps.h"
#include "runtime/server/roll_call.h"
#include "runtime/server/seat.h"
#include "runtime/server/shard_store.h"
#include "runtime/server/step_rates.h"
#include "runtime/server/totals_desk.h"

namespace blockmap::server {

struct PserverSettings {
  JobOptions job;
  int index = 0;
  std::optional<int64_t> staleness;
  int64_t slice_elements = 0;  // How much to update before links are served again.
  std::string start;           // Of protocol::Terms.
  // With checkpoints, and else null. The store then gives the shard its values.
  ShardStore* store = nullptr;
  Errands* errands = nullptr;
  std::function<SaveRequest()> take_request;
  bool watches_dismissal = false;
  bool has_init_file = false;
  RowProfile* profile = nullptr;
};

class PserverMachine final : public protocol::Machine {
 public:
  // The references must outlive it. The shard's map has the job's endpoints and trainer count.
  PserverMachine(const PserverSettings& settings, update::Shard& shard, PserverLog& step_log,
                 Trace& trace, protocol::Logger log);

  static std::vector<std::string> TrackNames(int trainers);

  // Once errands can report.
  void Start();
  // Whether it must be connected to pserver 0.
  bool needs_coordinator() const;
  int64_t steps() const { return steps_; }

  void DialFailed(int pserver, const std::string& reason) override;
  bool HasWork() const override;
  void Work() override;

 private:
  using Header = protocol::Header;
  using Peer = protocol::Peer;

  struct Starting {
    bool has_begun = false;
    bool is_loading = false;
    bool is_done = false;
    Origin::Kind kind = Origin::kStartupProgram;
    std::optional<Loaded> loaded;
    int64_t step = 0;
    // The rest is pserver 0's.
    size_t attempt = 0;
    RollCall round;
    std::set<int64_t> identities;
  };

  // Saves are numbered from 1. Each is announced to trainers, ordered from pservers, taken from the
  // shard and settled on the disk, and these numbers are of the last that has got so far. One that
  // is cancelled is never ordered.
  struct Saves {
    int64_t ordered = 0;
    int64_t taken = 0;
    int64_t cancelled = 0;
    int64_t token = 0;
    bool ordered_is_last = false;  // No step follows it.
    bool is_paused = false;
    bool is_writing = false;
    protocol::Duration taken_at{};
    protocol::Duration pause{};
    bool is_halted = false;  // Its update has failed, and it only finishes the save before that.
    // The rest is pserver 0's.
    int64_t announced = 0;
    int64_t settled = 0;
    int64_t least_trainer_steps = 0;  // For hearing of the announced one.
    bool announced_is_last = false;   // All trainers had finished.
    bool is_wanted = false;
    bool stop_is_wanted = false;
    std::string stop_reason;            // Empty if the job was told to.
    bool has_ended = false;             // All trainers have finished, and that has been seen to.
    std::optional<int64_t> saved_step;  // Absent once a trainer's state differs from what is saved.
    // The checkpoint whose values the shards still have, and whether a state has changed since.
    std::filesystem::path amendable;
    bool is_amended = false;
    TensorFile frozen;
    checkpoint::JobRecord job;
    RollCall round;
    // Of any pserver. It ends the job once the ordered save is settled.
    absl::Status update_failure;
    absl::Status failure;  // Of the last that was settled.
  };

  // members.cc
  void OnOpened(Peer& peer) override;
  absl::StatusOr<std::span<std::byte>> Place(Peer& peer, const Header& header) override;
  absl::Status OnRecord(Peer& peer, const Header& header, protocol::Bytes payload) override;
  void OnTick() override;
  std::string News(const Peer& peer) const override;
  bool IsSaving() const override;
  absl::Status OnHello(Peer& peer, const Header& header, protocol::Bytes payload);
  absl::Status CheckTerms(const protocol::Terms& terms) const;
  absl::Status OnGuestRecord(Peer& peer, const Header& header, protocol::Bytes payload);
  // "trainers 1, 4-7", or nothing if the pserver is at work.
  std::string Awaited() const;
  std::string StatusLine() const;

  // Whether every pserver has a link to pserver 0, and not only those that share totals.
  bool links_all_pservers() const { return store_ != nullptr || map_.mode == Mode::kAsync; }
  int64_t MostPayloadBytes(const Peer& peer, const Header& header) const;
  void OnJoin(Seat& seat);

  // absences.cc
  bool CanLose(const Peer& peer) const override;
  void OnGone(Peer& peer) override;
  bool MayReturn(const Seat& seat) const;
  // Frees the seat for a new process if the one that has it is gone, or as good as gone.
  void MakeRoomFor(Seat& seat);
  // Once nothing of an earlier process's step is left. Seats the one that waits for that, if any.
  void Vacate(Seat& seat);
  std::string AbsentPservers() const;
  void CheckAbsences();

  // start.cc
  const Origin& origin() const;
  void TryOrigin();
  void AskToLoad(Peer& pserver);
  void Load(const Origin& origin);
  void NoteLoaded(int pserver, const absl::Status& status, int64_t identity);
  void Go();
  absl::Status OnStartRecord(Peer& peer, const Header& header, protocol::Bytes payload);

  // saves.cc
  void SendResult(Header header, const absl::Status& result);
  static absl::Status ResultIn(const Header& header, protocol::Bytes payload);
  void AskForSave(bool and_stop, const std::string& reason = "");
  void StopIfATableIsFull();
  absl::Status OnStateRecord(Seat& seat, const Header& header);
  void SendKeptState(Seat& seat);
  int64_t SaveToTell(const Seat& seat) const;
  // Whether it has marked a save that is neither taken nor cancelled.
  bool AwaitsSave(const Seat& seat) const;
  // Whether its next step must wait for a save.
  bool IsHeld(const Seat& seat) const;
  // On pserver 0: whether a save is announced, and neither ordered nor cancelled.
  bool IsSavePending() const;
  // Whether async trainers are kept waiting by one that steps on to a point where it can be saved.
  bool IsSavePostponed() const;
  bool AllHaveMarked(int64_t save) const;
  void Announce();
  void CancelSave();
  absl::Status OnPostpone(Seat& seat, const Header& header);
  // Keeps a save and an AllReduce from waiting for each other.
  void UnblockMeeting();
  // Before an AllReduce ends. False if that has to wait for a save.
  bool AnnounceAtMeeting();
  // Between steps.
  void AdvanceSaves();
  void TakeOrder(const Header& order);
  void TakeShard();
  void WriteAmendment();
  void NoteSaved(int pserver, const absl::Status& status);
  void OnSettled(const absl::StatusOr<std::filesystem::path>& saved);
  void HaltAndFailAfterSave(const absl::Status& status);
  void FailOnceSettled(int64_t save, const absl::Status& status);
  absl::Status OnSaveRecord(Peer& peer, const Header& header, protocol::Bytes payload);
  bool HasSavedLast() const;

  // interludes.cc
  absl::Status OnInterludeRecord(Seat& seat, const Header& header, protocol::Bytes payload);
  absl::Status Assign(Seat& seat, const Header& header, protocol::Bytes payload);
  absl::Status JoinMeeting(Seat& seat, const Header& header, protocol::Bytes payload) const;
  void SettleMeeting();
  void EndMeeting(const Seat& first);
  ValueOrigin OriginOfValues() const;

  // keys.cc
  update::HashedBlock* HashedBlockAt(int index) const;
  absl::Status AssignKeys(Seat& seat, const Header& header, protocol::Bytes payload);
  absl::Status RetainKeys(Seat& seat, const Header& header, protocol::Bytes payload);
  absl::Status SendKeys(Seat& seat, const Header& header);

  // commits.cc
  void Prepare(Seat& seat);
  void CommitPreparedSteps();
  absl::Status OnCommitRecord(Peer& peer, const Header& header);
  // For a seat that is stepping and has lost its trainer. A committed step is still applied.
  void SettleAbandonedStep(Seat& seat);
  void Discard(Seat& seat);

  // steps.cc
  absl::Status OnTrainerRecord(Seat& seat, const Header& header, protocol::Bytes payload);
  absl::Status OnPserverRecord(Peer& peer, const Header& header, protocol::Bytes payload);
  void FailIfDeviceHas();
  void FailByItself(const absl::Status& status);
  absl::Status OnClose(Seat& seat);
  absl::Status OnOpen(Seat& seat, const Header& header);
  void Finish(Seat& seat);
  void Leave(Seat& seat);
  void BeginStepIfReady();
  void ExchangeTotals();
  void EndStep();
  int64_t SlowestSteps() const;
  void ReleaseDueTrainers();
  void SendDone(Seat& seat);

  const int index_;
  const std::optional<int64_t> staleness_;
  update::Shard& shard_;
  const BlockMap& map_;
  const bool takes_steps_;  // An idle pserver only waits for the job's end.
  const TrainerArena trainer_layout_;
  PserverLog& step_log_;
  Trace& trace_;
  RowProfile* const profile_;
  ShardStore* const store_;
  Errands* const errands_;
  const std::function<SaveRequest()> take_request_;
  const bool watches_dismissal_;
  const bool has_init_file_;
  const StateLimits state_limits_;
  const int64_t most_totals_;
  const bool has_frozen_tensors_;  // That trainers keep.
  Starting start_;
  Saves saves_;

  std::vector<Seat> seats_;
  int joined_ = 0;  // At some time.
  int finished_ = 0;
  int left_ = 0;
  absl::Status unfinished_;  // Names the async trainers that the job has given up waiting for.
  // On pserver 0 the others that are connected, and on those pserver 0.
  std::map<int, Peer*> pservers_;
  std::set<int> met_;      // Those that have been connected.
  std::string unreached_;  // Which other pserver keeps a trainer from joining, for a message.

  update::Round round_;
  TotalsDesk desk_;
  PreparedSteps others_prepared_;
  StepRates step_rates_;
  int64_t steps_ = 0;
  int opened_ = 0;                // Sync: the trainers that have opened this step.
  std::vector<Seat*> prepared_;   // Async: whose step has arrived whole, and is not committed.
  std::vector<Seat*> committed_;  // Async: the steps to take, in pserver 0's order.
  std::vector<Seat*> stepping_;   // Whose step is being taken.
  bool totals_offered_ = false;
  bool may_advance_ = false;  // Something has happened that Work must look at.
  protocol::Duration waiting_since_{};
  protocol::Duration last_report_{};
  protocol::Duration last_step_end_{};

  // Kept only for their memory.
  std::vector<const update::Contribution*> parts_;
  std::vector<PartialTotal> partial_totals_;
  std::vector<TrainerTotals> trainer_totals_;
};

}  // namespace blockmap::server

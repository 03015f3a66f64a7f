// A trainer's side of the protocol. What it sends is in requests.cc, what it hears or waits for
// in replies.cc, what it does between steps in interludes.cc, and its part in checkpoints in
// state.cc.
#pragma once

#include <algorithm>
#include <limits>
#include <string>
#include <vector>

#include "runtime/client/buffers.h"
#include "runtime/client/job_flags.h"
#include "runtime/client/offered_gradient.h"
#include "runtime/client/row_batch.h"
#include "runtime/job/options.h"
#include "runtime/job/save_signals.h"
#include "runtime/protocol/machine.h"
#include "runtime/tensors/safetensors.h"

namespace blockmap::client {

// Its calls are those of Client, but none blocks: is_waiting() says when the answers are in.
class ClientMachine final : public protocol::Machine {
 public:
  // The references must outlive it. `map` has the job's endpoints and trainer count.
  ClientMachine(const JobOptions& options, const BlockMap& map, int rank, Buffers& buffers,
                protocol::Logger log, protocol::Terms terms = {});

  void DialFailed(int pserver, const std::string& reason) override;
  bool is_waiting() const { return !outcome() && awaited_ > 0; }

  // These four use nothing that links change, so they need no lock.
  absl::StatusOr<const Variable*> VariableAt(int variable) const;
  const RowBatch& last_pull(int variable) const { return variables_[variable].pulled; }
  // Empty while pservers may be reading it.
  std::span<std::byte> RoomForPushedRows(int variable) const;
  // Once the answers are in, writes the rows that were pulled to where they were asked for.
  void DeliverRows();

  // Nor do these two, which read a whole gradient. The first comes after CheckCanOffer, and returns
  // whether Offer is to follow.
  absl::StatusOr<bool> CopyForOffer(int variable);
  bool IsAsOffered(int variable) const {
    return variables_[variable].offered.Equals(buffers_.Gradient(variable));
  }

  // These two swap `batch` for an old one, whose memory the caller can use again.
  absl::Status PullRows(int variable, RowBatch& batch, std::span<std::byte> rows);
  absl::Status PushRows(int variable, RowBatch& batch);
  absl::Status SetLearningRate(double rate);
  absl::Status BeginStep(int64_t samples, protocol::SampleCount count = protocol::kCountedSamples);
  absl::Status CheckCanOffer(int variable) const;
  void Offer(int variable);
  absl::Status Push(int variable, bool is_as_offered = false);
  absl::Status Skip(int variable);
  absl::Status PushScalar(const std::string& name, double value);
  absl::Status Pull();
  absl::Status Finish(bool await_others);
  absl::Status Read(const std::string& persistable, int64_t offset_elements,
                    std::span<std::byte> values);
  absl::Status Refresh();
  // No checkpoint may be reading what is written.
  absl::Status AskLeaveToWrite();
  // Sends as much as one record takes, and drops that from the arguments.
  absl::Status WriteSome(const std::string& persistable, int64_t& offset_elements,
                         protocol::Bytes& values);
  // A hashed table's rows, or a tensor of its optimizer's state.
  struct Column {
    int variable = 0;
    int64_t persistable = protocol::kCodesColumn;
  };
  struct KeyListing {
    Column column;
    std::vector<std::byte> values;
    int64_t next_shard = 0;
    int pserver = 0;
  };
  // A key's code, and where its row is in the caller's memory.
  using KeyedRow = std::pair<int64_t, protocol::Bytes>;
  absl::StatusOr<const Variable*> HashedTableAt(int variable) const;
  absl::StatusOr<Column> FindColumn(const std::string& persistable) const;
  // Adds some shards' values to `listing` by the time that the answers are in.
  absl::Status AskKeys(KeyListing& listing);
  // `rows` have ascending codes, and must fit one record.
  void WriteRows(Column column, std::span<const KeyedRow> rows);
  // Deals with some shards from `next_shard` on, and drops their codes from the ascending `codes`.
  void RetainSomeKeys(int variable, int64_t& next_shard, std::span<const int64_t>& codes);
  absl::Status AllReduce(const std::string& purpose, Reduction reduction, std::span<double> values);
  bool has_reduced() const { return has_reduced_; }
  ValueOrigin origin() const { return origin_; }
  // Bye may be lost with a link, so pservers first hear that there are no more steps, and answer.
  absl::Status PrepareToLeave();
  absl::Status Leave();
  void Abort(const std::string& reason);

  struct PackedState {
    std::string own;
    std::string frozen;
    int64_t position = 0;
    bool is_final = true;
  };
  // These three need no lock either.
  int64_t step() const { return step_; }
  const TrainerState& restored_state() const { return restored_; }
  absl::StatusOr<PackedState> PackState(const TrainerState& state) const;
  bool wants_state() const {
    return keeps_checkpoints_ && !finished_ && (!has_given_state_ || is_mark_due());
  }
  absl::Status GiveState(PackedState packed);
  absl::Status PostponeCheckpoint();
  absl::Status AwaitCheckpoint();
  // Once that has its answer: why the checkpoint was not saved, if it was not.
  std::string TakeSaveFailure() { return std::exchange(save_failure_, ""); }
  bool is_save_urgent() const { return is_save_urgent_; }
  const JobFlags& flags() const { return flags_; }
  absl::Status AskForCheckpoint(bool and_stop);
  // It is asked at every tick, so a request gets through whatever the trainer is doing.
  void PassOn(std::function<SaveRequest()> take_request) {
    take_request_ = std::move(take_request);
  }

  double learning_rate() const;
  Traffic traffic() const;

 private:
  using Header = protocol::Header;
  using Peer = protocol::Peer;
  static constexpr double kNoRate = std::numeric_limits<double>::quiet_NaN();

  struct Pserver {
    Peer* peer = nullptr;
    bool takes_steps = false;
    bool shares_memory = false;
    bool welcomed = false;
    bool owes_done = true;
    bool owes_finished = false;
    int64_t first_step = 0;     // Of this rank's that it had applied when we joined.
    int64_t owed_answers = 0;   // All but Done.
    int64_t owed_receipts = 0;  // Those of them that answer an Assign.
    int64_t held_bytes = 0;     // Of gradients that it has not been told of.
    int64_t value_bytes = 0;    // Of the blocks that trainers hold.
    double rate = kNoRate;
    std::string news;
    bool is_saving = false;
  };
  struct Served {
    std::vector<int> arena_indexes;  // By block.
    int64_t pushed_step = 0;
    OfferedGradient offered;
    RowBatch pushed;
    RowBatch pulled;
    std::byte* pulled_rows = nullptr;
    int64_t owed_parts = 0;
  };
  struct Scalar {
    std::vector<std::pair<int, int>> places;  // A pserver, and its index of the scalar.
    int64_t pushed_step = 0;
  };
  struct Reading {
    int persistable = 0;
    const Variable* variable = nullptr;  // Null for replicated state.
    int64_t element_bytes = 1;
    int64_t offset_elements = 0;
    std::span<std::byte> rest;
    int pserver = -1;
    int64_t asked_bytes = 0;
  };

  // requests.cc
  absl::Status CheckBetweenSteps(absl::string_view call) const;
  absl::Status CheckInStep(absl::string_view call) const;
  absl::Status NotePush(int variable, bool by_rows);
  // An outbox that is flushed only once it stands for enough bytes to be worth waking a pserver.
  protocol::Outbox& Batched(int pserver, int64_t gradient_bytes);
  // What a record says of where a part's values lie: 0 if they travel with it.
  int64_t PlaceOf(const RowBatch& batch, const RowBatch::Part& part, int pserver) const;
  void Await();
  void SendGradient(int variable, protocol::Kind kind, bool is_as_offered);
  void ForgetOffers();

  // interludes.cc
  absl::StatusOr<Reading> FindRange(const std::string& persistable, int64_t offset_elements,
                                    int64_t bytes) const;
  // Sets the pserver and the size of the range's first record.
  static void PlaceNextPiece(Reading& range, int64_t bytes);
  void AskNextRange();
  absl::Status AskForDone(absl::string_view call, protocol::Request request);
  void OnReduced(const Header& header);

  // keys.cc
  absl::Status OnKeys(const Header& header, protocol::Bytes payload);

  // state.cc
  absl::StatusOr<std::string> Pack(const TrainerState& state, bool frozen) const;
  bool owes_frozen() const {
    return keeps_checkpoints_ && rank_ == 0 && sent_frozen_.empty() &&
           restored_frozen_.bytes().empty();
  }
  bool is_mark_due() const { return announced_save_ > std::max(mark_, postponed_save_); }
  void MarkIfDue();
  void SendMark();
  absl::Status OnState(const Header& header);

  // replies.cc
  void OnOpened(Peer& peer) override;
  absl::StatusOr<std::span<std::byte>> Place(Peer& peer, const Header& header) override;
  absl::Status OnRecord(Peer& peer, const Header& header, protocol::Bytes payload) override;
  void OnGone(Peer& peer) override;
  void OnTick() override;
  std::string News(const Peer& peer) const override;
  absl::Status OnWelcome(Peer& peer, const Header& header, protocol::Bytes payload);
  absl::Status OnDone(int index, const Header& header);
  void TakeUpSteps();
  const OwnedBlock* FindBlock(int pserver, int index) const;
  std::string Awaited() const;

  const BlockMap& map_;
  const int rank_;
  Buffers& buffers_;
  std::vector<Pserver> pservers_;
  std::vector<Served> variables_;
  absl::flat_hash_map<std::string, Scalar> scalars_;
  absl::flat_hash_map<std::string, int> persistables_;

  int welcomes_ = 0;
  std::string first_start_;  // Of the first pserver to answer.
  bool all_have_joined_ = false;
  bool rate_is_settable_ = true;
  double rate_ = kNoRate;
  bool has_started_ = false;  // It has its first values.
  bool has_stepped_ = false;
  int64_t step_ = 0;  // The last that was begun.
  int64_t samples_ = 0;
  bool in_step_ = false;
  bool finished_ = false;
  Reading reading_;
  KeyListing* listing_ = nullptr;
  bool may_write_ = false;
  std::optional<std::span<double>> reducing_;
  bool has_reduced_ = false;
  ValueOrigin origin_ = ValueOrigin::kStartupProgram;
  std::vector<int> undelivered_;

  const StateLimits limits_;
  std::function<SaveRequest()> take_request_;
  bool keeps_checkpoints_ = false;
  bool has_given_state_ = false;
  bool is_save_urgent_ = false;
  std::string save_failure_;
  JobFlags flags_;
  int64_t announced_save_ = 0;
  int64_t mark_ = 0;
  int64_t postponed_save_ = 0;  // Since the last step.
  std::string sent_frozen_;
  std::string arriving_state_;
  TensorFile restored_own_;
  TensorFile restored_frozen_;
  TrainerState restored_;

  int64_t awaited_ = 0;  // Records of any kind.
  int64_t owed_dones_ = 0;
  protocol::Duration waiting_since_{};
  protocol::Duration last_save_news_{};
  protocol::Duration last_report_{};
  Traffic uncounted_;  // Bytes that no living link knows of.
};

}  // namespace blockmap::client

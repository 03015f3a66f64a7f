// A trainer's process as a state machine. It routes the pservers' frames to its parts. Their calls
// are those of Client, but none blocks: is_waiting() says when the answers are in.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/client/epoch_entry.h"
#include "runtime/client/watchdog.h"
#include "runtime/job/save_signals.h"

namespace blockmap::client {

class TrainerNode final : private connection::Handler {
 public:
  struct Settings {
    JobOptions job;
    int rank = 0;
    Terms terms;
    // It is asked at every tick, so a request gets through whatever the trainer is doing.
    std::function<SaveRequest()> take_save_request;
  };

  // The references must outlive it. `map` has the job's endpoints and trainer count, and changes
  // only in TakeNewLayout.
  TrainerNode(const Settings& settings, BlockMap& map, Buffers& buffers, Reporter& reporter);

  connection::Node& node() { return node_; }
  void DialPservers(std::span<const std::string> current = {}) { joining_.DialAll(current); }
  const JobFacts& facts() const { return joining_.facts(); }
  const PserverLinks& links() const { return parts_.links; }
  Steps& steps() { return parts_.steps; }
  Gradients& gradients() { return parts_.gradients; }
  const Parameters& parameters() const { return parts_.parameters; }
  Lookups& lookups() { return parts_.lookups; }
  Previews& previews() { return parts_.previews; }
  Reductions& reductions() { return parts_.reductions; }
  Broadcasts& broadcasts() { return parts_.broadcasts; }
  Checkpoints& checkpoints() { return parts_.checkpoints; }
  StoreExchange& store() { return parts_.store; }

  bool is_waiting() const { return !node_.outcome() && parts_.requests.is_waiting(); }
  bool awaits_rows() const { return parts_.requests.Awaits(Requests::Answer::kRows); }
  // The caller reads the map without the lock, so it changes the map itself, while it waits.
  bool has_new_layout() const { return !node_.outcome() && entry_.has_new_layout(); }
  void TakeNewLayout() { entry_.TakeNewLayout(); }
  // Once the answers are in, and without the lock: puts values and rows where the caller looks.
  absl::Status Deliver();

  // These concern several parts.
  absl::Status BeginStep(int64_t samples, bool is_counted = true);
  absl::Status BeginPreview(const PreviewRequest& request);
  // No lookup may be unanswered, since a later epoch could not answer it as of before the step.
  absl::Status Pull();
  absl::Status Refresh();
  absl::Status AskToWrite();
  void Ask(std::vector<StoreRequest> requests);
  // Within a step, it is the state that the trainer will have once that step is applied.
  void GiveResumePoint(StatePacker::Packed state);
  // A Bye may be lost with a link, so pservers first hear that there are no more steps, and answer.
  absl::Status PrepareToLeave();
  absl::Status Leave();
  void Abort(const std::string& reason);

 private:
  void OnOpened(Connection& pserver) override { joining_.OnOpened(pserver); }
  void OnDialFailed(int line, const std::string& reason) override;
  void OnNobodyListens(int line) override { joining_.OnNobodyListens(line); }
  void OnGone(Connection& pserver) override;
  bool CanLose(const Connection& pserver) const override;
  void OnLost(const Connection& pserver, const std::string& why) override;
  absl::StatusOr<int64_t> AdmitAttachment(Connection& pserver, const Envelope& envelope) override;
  absl::Status OnControl(Connection& pserver, const Envelope& envelope) override;
  absl::StatusOr<wire::Destination> PlaceData(Connection& pserver,
                                              const wire::Header& header) override;
  absl::Status OnData(Connection& pserver, const wire::Header& header) override;
  void FillPing(const Connection& /*pserver*/, wire::Ping& ping) const override {
    watchdog_.FillPing(ping);
  }
  void OnTick() override;
  void Advance() override;

  bool IsOfEpoch(const Connection& pserver) const;
  absl::Status OnReply(int pserver, const Envelope& envelope);
  absl::Status OnCoordinatorMessage(const Envelope& envelope);
  absl::Status OnDone(int pserver, const wire::Control& message);
  absl::Status OnSaveNotice(const wire::Control& message);
  void CompleteDone(int pserver);

  const BlockMap& map_;
  const int rank_;
  Buffers& buffers_;
  const std::function<SaveRequest()> take_save_request_;
  connection::Node node_;
  Joining joining_;
  TrainerParts parts_;
  Watchdog watchdog_;
  EpochEntry entry_;
  // The coordinator's Done has come, and counts once its notice has too.
  bool awaits_notice_ = false;
  bool is_leaving_ = false;
  // The coordinator holds this step's Done back, and wants to end the epoch.
  enum class Switch { kNone, kAnnounced, kExpected };
  Switch switch_ = Switch::kNone;
};

}  // namespace blockmap::client

// A trainer's process as a state machine. It routes the pservers' frames to its parts. Their calls
// are those of Client, but none blocks: is_waiting() says when the answers are in.
#pragma once

#include <functional>
#include <string>

#include "runtime/client/broadcasts.h"
#include "runtime/client/checkpoints.h"
#include "runtime/client/gradients.h"
#include "runtime/client/lookups.h"
#include "runtime/client/parameters.h"
#include "runtime/client/previews.h"
#include "runtime/client/store_requests.h"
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
  struct Reply {
    wire::SharedBuffer bytes;
    int64_t next_shard = 0;
  };

  // The references must outlive it. `map` has the job's endpoints and trainer count.
  TrainerNode(const Settings& settings, const BlockMap& map, Buffers& buffers, Reporter& reporter);

  connection::Node& node() { return node_; }
  const JobFacts& facts() const { return joining_.facts(); }
  const PserverLinks& links() const { return links_; }
  Steps& steps() { return steps_; }
  Gradients& gradients() { return gradients_; }
  const Parameters& parameters() const { return parameters_; }
  Lookups& lookups() { return lookups_; }
  Previews& previews() { return previews_; }
  Broadcasts& broadcasts() { return broadcasts_; }
  Checkpoints& checkpoints() { return checkpoints_; }

  bool is_waiting() const { return !node_.outcome() && requests_.is_waiting(); }
  // Once the answers are in, and without the lock: puts values and rows where the caller looks.
  void Deliver();

  // These concern several parts.
  absl::Status BeginStep(int64_t samples, bool is_counted = true);
  absl::Status BeginPreview(const PreviewRequest& request);
  absl::Status Pull();
  absl::Status Refresh();
  void Ask(const StoreRequest& request);
  // Of the last that was answered.
  Reply TakeReply() { return std::exchange(reply_, {}); }
  absl::Status AllReduce(const std::string& purpose, Reduction reduction, std::span<double> values);
  absl::Status SumOverStep(std::span<double> values);
  bool has_reduced() const { return has_reduced_; }
  // A Bye may be lost with a link, so pservers first hear that there are no more steps, and answer.
  absl::Status PrepareToLeave();
  absl::Status Leave();
  void Abort(const std::string& reason);

 private:
  void OnOpened(Connection& pserver) override { joining_.OnOpened(pserver); }
  void OnDialFailed(int pserver, const std::string& reason) override;
  void OnGone(Connection& pserver) override { links_.OnGone(pserver); }
  absl::StatusOr<int64_t> AdmitAttachment(Connection& pserver, const Envelope& envelope) override;
  absl::Status OnControl(Connection& pserver, const Envelope& envelope) override;
  absl::StatusOr<wire::Destination> PlaceData(Connection& pserver,
                                              const wire::Header& header) override;
  absl::Status OnData(Connection& pserver, const wire::Header& header) override;
  void FillPing(const Connection& /*pserver*/, wire::Ping& ping) const override {
    watchdog_.FillPing(ping);
  }
  void OnTick() override;

  absl::Status SendAllReduce(const wire::Message& message, std::span<double> values);
  absl::Status OnCoordinatorMessage(const Envelope& envelope);
  absl::Status OnDone(int pserver, const wire::Control& message);
  void CompleteDone(int pserver);
  absl::Status OnAllReduceResult(const Envelope& envelope);

  const BlockMap& map_;
  const int rank_;
  Buffers& buffers_;
  const std::function<SaveRequest()> take_save_request_;
  connection::Node node_;
  PserverLinks links_;
  Requests requests_;
  Joining joining_;
  Steps steps_;
  Gradients gradients_;
  Parameters parameters_;
  Lookups lookups_;
  Previews previews_;
  Broadcasts broadcasts_;
  Checkpoints checkpoints_;
  Watchdog watchdog_;

  bool has_started_ = false;  // It has its first values.
  // Pserver 0's Done has come, and counts once the coordinator's notice has too.
  bool awaits_notice_ = false;
  Reply reply_;
  std::span<double> reduced_;
  bool has_reduced_ = false;
};

}  // namespace blockmap::client

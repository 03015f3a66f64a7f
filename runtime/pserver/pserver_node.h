// A pserver's process as a state machine. It lets callers in, and routes their frames to its server
// and, on pserver 0, to the coordinator.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "runtime/job/save_signals.h"
#include "runtime/pserver/admission.h"
#include "runtime/pserver/local_channel.h"
#include "runtime/pserver/watchdog.h"

namespace blockmap::pserver {

struct PserverSettings {
  JobOptions job;
  int index = 0;
  std::optional<int64_t> staleness;
  int64_t slice_elements = 0;
  std::string start;  // Of the job's terms.
  bool has_init_file = false;
  RowProfile* profile = nullptr;
  // With checkpoints, and else null. Only pserver 0 has the folder.
  server::ShardFiles* files = nullptr;
  coordinator::CheckpointFolder* folder = nullptr;
  BackgroundExecutor* background = nullptr;
  std::function<SaveRequest()> take_save_request;
  bool watches_dismissal = false;
};

class PserverNode final : private connection::Handler {
 public:
  // The references must outlive it. The shard's map has the job's endpoints and trainer count.
  PserverNode(const PserverSettings& settings, update::Shard& shard, PserverLog& log, Trace& trace,
              Reporter& reporter);

  connection::Node& node() { return node_; }
  server::Server& server() { return server_; }
  void FillStatus(wire::Status& status) const;
  // Whether it must be connected to pserver 0.
  bool dials_coordinator() const { return dials_coordinator_; }

 private:
  void OnOpened(Connection& connection) override;
  void OnDialFailed(int pserver, const std::string& reason) override;
  void OnGone(Connection& connection) override;
  bool CanLose(const Connection& connection) const override;
  absl::StatusOr<int64_t> AdmitAttachment(Connection& connection,
                                          const Envelope& envelope) override;
  absl::Status OnControl(Connection& connection, const Envelope& envelope) override;
  absl::StatusOr<wire::Destination> PlaceData(Connection& connection,
                                              const wire::Header& header) override;
  absl::Status OnData(Connection& connection, const wire::Header& header) override;
  void FillPing(const Connection& connection, wire::Ping& ping) const override {
    watchdog_.FillPing(connection, ping);
  }
  void OnTick() override;
  void Advance() override;
  connection::Task* TakeTask() override { return server_.TakeTask(); }

  absl::Status OnStrangerMessage(Connection& connection, const wire::Control& message);
  absl::Status OnHello(Connection& connection, const wire::Hello& hello);
  absl::Status AdmitPserver(Connection& connection, int index);
  absl::Status OnGuestMessage(Connection& connection, const wire::Control& message);
  absl::Status OnWelcome(Connection& connection, const wire::Control& message);
  absl::Status OnPserverMessage(Connection& connection, const wire::Control& message);
  absl::Status OnTrainerMessage(int rank, const Envelope& envelope);
  // Whether it is a trainer that has joined, and has its rank to itself.
  bool IsCurrentTrainer(const Connection& connection) const;
  void NoteAbsentPserver();
  void DeliverToCoordinator();
  void FailUnlessOk(const absl::Status& status);
  bool HasSavedLast() const;

  const PserverSettings settings_;
  const update::Shard& shard_;
  const BlockMap& map_;
  // Whether every pserver joins the coordinator, and not only those that share totals.
  const bool all_join_coordinator_;
  const bool dials_coordinator_;
  const int64_t max_held_bytes_;
  const int64_t max_broadcast_bytes_;
  connection::Node node_;
  const Admission admission_;
  server::Server server_;
  const std::unique_ptr<coordinator::Coordinator> coordinator_;  // On pserver 0.
  LocalChannel to_coordinator_{"the coordinator"};
  LocalChannel to_server_{"pserver 0's server"};
  Watchdog watchdog_;
  // On pserver 0 the others that have said hello, and on those pserver 0 once it has answered.
  std::map<int, Connection*> pservers_;
  bool has_met_coordinator_ = false;
  bool has_any_trainer_joined_ = false;
};

}  // namespace blockmap::pserver

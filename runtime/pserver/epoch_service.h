// A pserver in one epoch. It routes its peers' frames to its server and, if that runs here, to the
// coordinator.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "runtime/pserver/epoch_background.h"
#include "runtime/pserver/local_channel.h"
#include "runtime/pserver/share.h"
#include "runtime/pserver/watchdog.h"

namespace blockmap::pserver {

class EpochService {
 public:
  // The references must outlive it.
  EpochService(const Context& context, Share& share, wire::Epoch epoch,
               coordinator::Records& records);

  // Calls the coordinator, if it must.
  void Begin();
  // Stops serving, and hangs up on the other pservers. Background jobs may still use it.
  void End();

  // Once it has started, it has its whole reason.
  const wire::Epoch& epoch() const { return epoch_; }
  bool is_first() const { return epoch_.number() == wire::kFirstEpoch; }
  bool has_started() const { return has_started_; }
  Share& share() const { return share_; }
  server::Server& server() const { return *share_.server; }
  // Null unless it runs here.
  const coordinator::Coordinator* coordinator() const { return coordinator_.get(); }
  std::string StatusLine() const { return watchdog_.StatusLine(); }

  // In the first epoch the server admits a trainer at its hello. In a later one it does so when it
  // has settled the last, which may be after the trainer's Join.
  void OnTrainerJoined(Connection& trainer);
  absl::Status AdmitTrainer(Connection& trainer, const wire::Hello& hello) const;
  void ServeTrainer(Connection& trainer, const wire::Join& join);

  absl::Status OnPserverHello(Connection& connection, const wire::Hello& hello);
  bool HasLine(int line) const { return line == line_; }
  void OnOpened(Connection& connection);
  bool IsJoinedPserver(const Connection& connection) const { return joined_.contains(&connection); }
  // Without another epoch.
  bool CanLose(const Connection& connection) const;
  void OnGone(Connection& connection);

  // For a peer that has said hello, but for a trainer's Join.
  int64_t AdmitAttachment(const Connection& connection, const wire::Control& message) const;
  absl::Status OnControl(Connection& connection, const Envelope& envelope);
  absl::StatusOr<wire::Destination> PlaceData(const Connection& connection,
                                              const wire::Header& header) const;
  void FillPing(const Connection& connection, wire::Ping& ping) const;
  void OnSaveRequest(bool and_stop);
  void OnTick();
  void Advance();

 private:
  absl::Status OnWelcome(Connection& connection, const wire::Control& message);
  absl::Status OnPserverMessage(Connection& connection, const wire::Control& message);
  absl::Status OnCoordinatorMessage(const wire::Control& message);
  absl::Status OnTrainerMessage(Connection& connection, const Envelope& envelope);
  // Whether it is a trainer that the server has, and has its rank to itself.
  bool IsCurrentTrainer(const Connection& connection) const;
  bool IsCoordinatorsTrainer(const Connection& connection) const;
  void NoteAbsentPserver();
  void DeliverToCoordinator();
  void FailUnlessOk(const absl::Status& status);
  bool HasSavedLast() const;
  void EndJobIfOver();

  const Context& context_;
  connection::Node& node_;
  Share& share_;
  wire::Epoch epoch_;
  const bool is_resilient_;
  // Whether every pserver joins the coordinator, and not only those that share totals.
  const bool all_join_coordinator_;
  const bool dials_coordinator_;
  const int64_t max_state_bytes_;
  EpochBackground background_;
  const std::unique_ptr<coordinator::Coordinator> coordinator_;
  LocalChannel to_coordinator_{"the coordinator"};
  LocalChannel to_server_{"the coordinator's server"};
  Watchdog watchdog_;
  int line_ = 0;
  // Here the others that have said hello, and on those the coordinator's once it has answered.
  std::map<int, Connection*> pservers_;
  std::set<const Connection*> joined_;  // Of those.
  bool has_met_coordinator_ = false;
  bool has_started_;
};

// Whether all pservers of its first epoch wait for the coordinator's word to start.
bool AwaitsStart(const Charter& charter, const Share& share);

}  // namespace blockmap::pserver

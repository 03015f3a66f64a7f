// A pserver's process as a state machine. It finds out what each caller wants, and passes its
// frames to the part that deals with that.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "runtime/pserver/migrations.h"

namespace blockmap::pserver {

class PserverNode final : private connection::Handler {
 public:
  // The references must outlive it. A pserver that is to join a job that is running has no share,
  // and no charter.
  PserverNode(const PserverSettings& settings, std::optional<Charter> charter,
              std::unique_ptr<Share> share, PserverLog& log, Trace& trace, Reporter& reporter);

  connection::Node& node() { return node_; }
  // Within an event, once the process listens.
  void Begin();
  const Membership& membership() const { return membership_; }
  // The one that it has last served. Null if it has none.
  Share* share() const { return membership_.share(); }
  void FillStatus(wire::Status& status) const;

 private:
  void OnOpened(Connection& connection) override;
  void OnDialFailed(int line, const std::string& reason) override;
  void OnGone(Connection& connection) override;
  bool CanLose(const Connection& connection) const override;
  void OnLost(const Connection& connection, const std::string& why) override;
  absl::StatusOr<int64_t> AdmitAttachment(Connection& connection,
                                          const Envelope& envelope) override;
  absl::Status OnControl(Connection& connection, const Envelope& envelope) override;
  absl::StatusOr<wire::Destination> PlaceData(Connection& connection,
                                              const wire::Header& header) override;
  absl::Status OnData(Connection& connection, const wire::Header& header) override;
  void FillPing(const Connection& connection, wire::Ping& ping) const override;
  void OnTick() override;
  void Advance() override;
  connection::Task* TakeTask() override;

  EpochService* service() const { return membership_.service(); }
  absl::Status OnStrangerMessage(Connection& connection, const wire::Control& message);
  absl::Status OnHello(Connection& connection, const wire::Hello& hello);
  absl::Status OnErrand(Connection& connection, const Envelope& envelope);
  absl::Status OnStage(Connection& connection, const Envelope& envelope);
  void Describe(const Connection& asker, const wire::AskDescription& wanted);
  void PassOnSaveRequests();

  connection::Node node_;
  Context context_;
  Leftovers leftovers_{context_};
  Staging staging_{context_, leftovers_};
  Membership membership_;
  Migrations migrations_{context_, membership_};
  SaveRequest save_request_ = SaveRequest::kNone;
  uint32_t epoch_of_request_ = 0;  // In which that was passed on.
};

}  // namespace blockmap::pserver

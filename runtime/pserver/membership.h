// A pserver's way from one epoch to the next: it lets trainers in, tells them where it stands when
// it has no epoch, and agrees to trainer 0's proposal. docs/protocol.md has the rules.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "runtime/pserver/epoch_service.h"
#include "runtime/pserver/leftovers.h"
#include "runtime/pserver/staging.h"

namespace blockmap::pserver {

class Membership {
 public:
  // The references must outlive it. Without a share, the pserver waits until a job gives it one.
  Membership(Context& context, std::unique_ptr<Share> share, Staging& staging, Leftovers& leftovers,
             PserverLog& log, Trace& trace);

  // Null between epochs.
  EpochService* service() const { return service_.get(); }
  // The one that it has last served. Null if it has none.
  Share* share() const { return share_.get(); }
  // The last that it has seen come into force.
  const wire::Epoch& started() const { return started_; }
  // Whether that is still in force, and every trainer is in it.
  bool is_in_force() const { return service_ && service_->has_started() && !broken_at_; }
  bool is_between_epochs() const { return broken_at_.has_value(); }
  // Whether the loss of a peer leads to another epoch.
  bool can_regroup() const;
  bool has_exited() const { return has_exited_; }
  std::string StatusLine() const;

  absl::Status OnTrainerHello(Connection& connection, const wire::Hello& hello);
  // Returns nothing if the message is for the epoch's service.
  std::optional<absl::Status> OnControl(Connection& connection, const wire::Control& message);
  void OnGone(Connection& connection);
  // `target` is where a migration leads, if it is one that ends the epoch.
  void Break(std::optional<wire::Epoch> target = {});
  // The job has gone on without this pserver, whose values are of no use any more.
  void Resign();
  // Ends this process, which the job does not need.
  void Exit(const std::string& reason);
  void OnTick();
  void Advance();

 private:
  struct Caller {
    Connection* connection = nullptr;
    wire::Hello hello;
    Duration since{};
    std::optional<wire::Join> join;
    bool is_served = false;
  };
  struct Rank {
    Caller holder;
    Caller next;  // A new process, which waits to see whether the holder is still there.
    // The last process that has joined, and in which epoch.
    int64_t process = 0;
    uint32_t epoch = 0;
  };

  void AddServer(Share& share, bool is_filled);
  absl::Status AdmitAtOnce(Connection& connection, const wire::Hello& hello);
  void Seat(Caller caller);
  void SendStanding(Connection& connection) const;
  absl::Status OnJoin(Caller& caller, const wire::Control& message);
  absl::Status OnProposal(Connection& connection, const wire::Control& message);
  void OnLeftOut(Connection& connection, const wire::Epoch& epoch);
  void NoteStart();
  void ServeTrainers();
  Caller* FindHolder(const Connection& connection);

  Context& context_;
  connection::Node& node_;
  Staging& staging_;
  Leftovers& leftovers_;
  PserverLog& log_;
  Trace& trace_;
  std::unique_ptr<Share> share_;
  std::shared_ptr<coordinator::Records> records_;
  std::unique_ptr<EpochService> service_;
  uint32_t accepted_ = 0;
  wire::Epoch started_;
  std::optional<wire::Epoch> target_;
  std::vector<Rank> ranks_;  // In a sync job.
  int unserved_ = 0;         // Trainers that have joined a later epoch, and wait for the server.
  std::optional<Duration> broken_at_;
  Duration idle_since_{};  // Without a share.
  bool has_any_trainer_joined_ = false;
  bool has_exited_ = false;
};

}  // namespace blockmap::pserver

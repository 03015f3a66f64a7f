// A pserver's side of the protocol. Who may come in and who is waited for is in members.cc, and the
// steps are in steps.cc.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "runtime/metrics/trace.h"
#include "runtime/server/seat.h"
#include "runtime/server/totals_desk.h"

namespace blockmap::server {

struct PserverSettings {
  JobOptions job;
  int index = 0;
  std::optional<int64_t> staleness;
  int64_t slice_elements = 0;  // How much to update before links are served again.
  std::string start;           // Of protocol::Terms.
};

class PserverMachine final : public protocol::Machine {
 public:
  // The references must outlive it. The shard's map has the job's endpoints and trainer count.
  PserverMachine(const PserverSettings& settings, const update::Shard& shard, PserverLog& step_log,
                 Trace& trace, protocol::Logger log);

  static std::vector<std::string> TrackNames(int trainers);

  // Whether it must be connected to pserver 0.
  bool needs_coordinator() const;
  int64_t steps() const { return steps_; }

  void DialFailed(int pserver, const std::string& reason) override;
  bool HasWork() const override;
  void Work() override;

 private:
  using Header = protocol::Header;
  using Peer = protocol::Peer;

  // members.cc
  void OnOpened(Peer& peer) override;
  absl::StatusOr<std::span<std::byte>> Place(Peer& peer, const Header& header) override;
  absl::Status OnRecord(Peer& peer, const Header& header, protocol::Bytes payload) override;
  void OnGone(Peer& peer) override;
  void OnTick() override;
  std::string News(const Peer& peer) const override;
  absl::Status OnHello(Peer& peer, const Header& header, protocol::Bytes payload);
  absl::Status CheckTerms(const protocol::Terms& terms) const;
  absl::Status OnGuestRecord(Peer& peer, const Header& header, protocol::Bytes payload);
  // "trainers 1, 4-7", or nothing if the pserver is at work.
  std::string Awaited() const;
  std::string StatusLine() const;

  // steps.cc
  absl::Status OnTrainerRecord(Seat& seat, const Header& header, protocol::Bytes payload);
  absl::Status OnPserverRecord(Peer& peer, const Header& header, protocol::Bytes payload);
  void FailIfDeviceHas();
  void FailByItself(const absl::Status& status);
  absl::Status OnClose(Seat& seat);
  void Finish(Seat& seat);
  void BeginStepIfReady();
  void ExchangeTotals();
  void EndStep();
  int64_t SlowestSteps() const;
  void ReleaseDueTrainers();
  void SendDone(Seat& seat);

  const int index_;
  const std::optional<int64_t> staleness_;
  const update::Shard& shard_;
  const BlockMap& map_;
  const bool takes_steps_;  // An idle pserver only waits for the job's end.
  const TrainerArena trainer_layout_;
  PserverLog& step_log_;
  Trace& trace_;

  std::vector<Seat> seats_;
  int joined_ = 0;
  int finished_ = 0;
  int left_ = 0;
  // On pserver 0 the others that are connected, and on those pserver 0.
  absl::flat_hash_map<int, Peer*> pservers_;
  bool met_coordinator_ = false;
  std::string unreached_;  // Which other pserver keeps a trainer from joining, for a message.

  update::Round round_;
  TotalsDesk desk_;
  int64_t steps_ = 0;
  int opened_ = 0;               // Sync: the trainers that have opened this step.
  std::vector<Seat*> closed_;    // Async: the steps to take, in order of arrival.
  std::vector<Seat*> stepping_;  // Whose step is being taken.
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

#include "runtime/server/lobby.h"

#include "base/status.h"
#include "plan/folder.h"
#include "plan/map_json.h"
#include "plan/program/codec.h"
#include "proto/wire.pb.h"
#include "runtime/transport/network.h"

namespace blockmap::server {
namespace {

using protocol::Header;
using protocol::Kind;
using protocol::Peer;

constexpr int64_t kMaxShareBytes = int64_t{1} << 30;

absl::StatusOr<PlanShare> ParseShare(protocol::Bytes payload) {
  proto::PlanShare message;
  if (!message.ParseFromArray(payload.data(), static_cast<int>(payload.size()))) {
    return BadInput("its plan is malformed");
  }
  PlanShare share;
  ASSIGN_OR_RETURN(share.map, ParseBlockMap(message.map()));
  ASSIGN_OR_RETURN(share.programs.main, ParseProgram(message.main()));
  ASSIGN_OR_RETURN(share.programs.startup, ParseProgram(message.startup()));
  return share;
}

class Lobby final : public protocol::Machine {
 public:
  Lobby(const JobOptions& job, int index, const protocol::Logger& log)
      : Machine(job, {}, log), index_(index) {}

  PlanShare TakeShare() { return std::move(share_); }
  void DialFailed(int /*pserver*/, const std::string& /*reason*/) override {}

 private:
  void OnOpened(Peer& /*peer*/) override {}
  void OnGone(Peer& /*peer*/) override {}

  absl::StatusOr<std::span<std::byte>> Place(Peer& peer, const Header& header) override {
    if (header.kind != Kind::kPlan) return Unexpected(header);
    if (header.step != protocol::kVersion) {
      return BadInput("it is of another release of blockmap; run one throughout a job");
    }
    if (header.index != index_) {
      return BadInput("it takes pserver ", index_, " for pserver ", header.index,
                      "; list the endpoints in the same order everywhere");
    }
    // A large plan may take longer to arrive than a stranger is given.
    peer.standing = Peer::Standing::kGuest;
    PingEvery(peer, header.size);
    return PlaceInScratch(peer, header, kMaxShareBytes);
  }

  absl::Status OnRecord(Peer& /*peer*/, const Header& header, protocol::Bytes payload) override {
    if (header.kind != Kind::kPlan) return Unexpected(header);
    ASSIGN_OR_RETURN(share_, ParseShare(payload));
    Succeed();
    return absl::OkStatus();
  }

  void OnTick() override {
    if (now() < options_.connect_timeout) return;
    Fail(absl::DeadlineExceededError(
        absl::StrCat("pserver ", index_, " has no plan, and trainer 0 sent none within ",
                     protocol::SecondsText(options_.connect_timeout))));
  }

  const int index_;
  PlanShare share_;
};

class Courier final : public protocol::Machine {
 public:
  Courier(const JobOptions& job, std::string pserver_name, std::string share)
      : Machine(job, {}, [](const std::string& /*message*/) {}),
        pserver_name_(std::move(pserver_name)),
        share_(std::move(share)) {}

  void DialFailed(int /*pserver*/, const std::string& reason) override {
    Fail(absl::UnavailableError(
        absl::StrCat("cannot send the plan to ", pserver_name_, ": ", reason)));
  }

 private:
  void OnOpened(Peer& peer) override {
    peer.name = pserver_name_;
    peer.standing = Peer::Standing::kMember;
    To(peer).Lend({.kind = Kind::kPlan,
                   .index = peer.index,
                   .step = protocol::kVersion,
                   .size = wanted_ping_milliseconds()},
                  protocol::BytesOf(share_));
  }
  void OnGone(Peer& /*peer*/) override {}

  absl::StatusOr<std::span<std::byte>> Place(Peer& /*peer*/, const Header& header) override {
    return Unexpected(header);
  }

  absl::Status OnRecord(Peer& /*peer*/, const Header& header,
                        protocol::Bytes /*payload*/) override {
    if (header.kind == Kind::kBye) Succeed();
    return outcome() || header.kind == Kind::kPing ? absl::OkStatus() : Unexpected(header);
  }

  void OnTick() override {
    if (now() >= options_.connect_timeout) DialFailed(0, "it does not answer");
  }

  const std::string pserver_name_;
  const std::string share_;
};

}  // namespace

absl::StatusOr<PlanShare> AwaitPlan(const JobOptions& job, int index, const std::string& endpoint,
                                    const protocol::Logger& log) {
  Lobby lobby(job, index, log);
  ASSIGN_OR_RETURN(std::unique_ptr<transport::Network> network,
                   transport::Network::Start(lobby, -1, job, transport::Service::kLobby));
  // The whole job may call, and wait for this pserver to have its plan.
  RETURN_IF_ERROR(network->Listen(endpoint, job.trainers.value_or(1) + std::ssize(job.pservers)));
  log(absl::StrCat("waiting on ", endpoint, " for trainer 0 to send the plan"));
  network->WaitUntil([&] { return lobby.is_over(); });
  network.reset();
  RETURN_IF_ERROR(*lobby.outcome());
  return lobby.TakeShare();
}

absl::Status SendPlan(const JobOptions& job, const BlockMap& map, int pserver) {
  const std::string stem = PserverStem(pserver);
  ASSIGN_OR_RETURN(const Program main, ReadPlanProgram(job.plan, map, stem));
  ASSIGN_OR_RETURN(const Program startup, ReadPlanProgram(job.plan, map, stem + kStartupSuffix));
  proto::PlanShare share;
  share.set_map(BlockMapJson(map));
  share.set_main(SerializeProgram(main));
  share.set_startup(SerializeProgram(startup));
  if (share.ByteSizeLong() > kMaxShareBytes) {
    return BadInput("a plan of more than 1 GiB for one pserver cannot be sent; give it the folder");
  }
  Courier courier(job, protocol::PserverName(map, pserver), share.SerializeAsString());
  ASSIGN_OR_RETURN(std::unique_ptr<transport::Network> network,
                   transport::Network::Start(courier, -1, job, transport::Service::kLobby));
  network->Dial(pserver, map.pservers[pserver], /*patient=*/false);
  network->WaitUntil([&] { return courier.is_over(); });
  network.reset();
  return *courier.outcome();
}

}  // namespace blockmap::server

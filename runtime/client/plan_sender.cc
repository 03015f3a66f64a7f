#include "runtime/client/plan_sender.h"

#include "base/status.h"
#include "plan/codec/codec.h"
#include "plan/folder.h"
#include "plan/map_json.h"
#include "runtime/transport/network.h"
#include "runtime/wire/text.h"

namespace blockmap::client {
namespace {

class PlanSender final : private connection::Handler {
 public:
  PlanSender(const JobOptions& job, std::string pserver_name, std::string share)
      : pserver_name_(std::move(pserver_name)),
        share_(std::move(share)),
        node_(job, *this, reporter_) {}

  connection::Node& node() { return node_; }

 private:
  void OnOpened(connection::Connection& pserver) override {
    pserver.Identify(pserver.peer(), pserver_name_);
    pserver.set_state(connection::Connection::State::kMember);
    const wire::Message message;
    message->mutable_plan()->set_pserver(pserver.peer()->index);
    message->mutable_plan()->set_ping_milliseconds(node_.ping_period().count());
    pserver.Send(*message, 0, {wire::BytesOf(share_)});
  }

  void OnDialFailed(int /*line*/, const std::string& reason) override {
    node_.Fail(absl::UnavailableError(
        absl::StrCat("cannot send the plan to ", pserver_name_, ": ", reason)));
  }

  absl::Status OnControl(connection::Connection& /*pserver*/,
                         const connection::Envelope& envelope) override {
    const wire::Control& message = envelope.message;
    if (message.has_bye()) node_.Succeed();
    return message.has_bye() || message.has_ping() ? absl::OkStatus() : wire::Unexpected(message);
  }

  void OnTick() override {
    if (node_.now() >= node_.options().connect_timeout) OnDialFailed(0, "it does not answer");
  }

  const std::string pserver_name_;
  const std::string share_;
  SilentReporter reporter_;
  connection::Node node_;
};

}  // namespace

absl::Status SendPlan(const JobOptions& job, const BlockMap& map, int pserver,
                      std::optional<uint64_t> default_seed) {
  const std::string stem = PserverStem(pserver);
  ASSIGN_OR_RETURN(const Program main, ReadPlanProgram(job.plan, map, stem));
  ASSIGN_OR_RETURN(const Program startup, ReadPlanProgram(job.plan, map, stem + kStartupSuffix));
  wire::PlanShare share;
  share.set_map(BlockMapJson(map));
  share.set_main(SerializeProgram(main));
  share.set_startup(SerializeProgram(startup));
  ASSIGN_OR_RETURN(*share.mutable_source(), ReadPlanSource(job.plan, map));
  if (default_seed) share.set_default_seed(*default_seed);
  if (share.ByteSizeLong() > wire::kMaxPlanBytes) {
    return BadInput("a plan of more than 1 GiB for one pserver cannot be sent; give it the folder");
  }
  PlanSender sender(job, wire::PserverName(map, pserver), share.SerializeAsString());
  ASSIGN_OR_RETURN(
      std::unique_ptr<transport::Network> network,
      transport::Network::Start(sender.node(), {.service = transport::Service::kPlan}));
  network->Dial(pserver, map.pservers[pserver], /*is_patient=*/false);
  network->WaitUntil([&] { return sender.node().is_over(); });
  network.reset();
  return *sender.node().outcome();
}

}  // namespace blockmap::client

#include "base/status.h"
#include "runtime/pserver/pserver.h"
#include "runtime/transport/network.h"

namespace blockmap {
namespace {

using protocol::Header;
using protocol::Kind;
using protocol::Peer;

class StatusAsker final : public protocol::Machine {
 public:
  explicit StatusAsker(std::chrono::milliseconds timeout)
      : Machine({.connect_timeout = timeout, .failure_timeout = 2 * timeout}, {},
                [](const std::string& /*message*/) {}) {}

  const std::string& answer() const { return answer_; }

  void DialFailed(int /*pserver*/, const std::string& reason) override {
    Fail(absl::UnavailableError(absl::StrCat("no answer: ", reason)));
  }

 private:
  void OnOpened(Peer& peer) override {
    peer.name = "the pserver";
    peer.standing = Peer::Standing::kMember;
    To(peer).Add({Kind::kAskStatus});
  }

  absl::StatusOr<std::span<std::byte>> Place(Peer& /*peer*/, const Header& header) override {
    return Unexpected(header);
  }

  absl::Status OnRecord(Peer& /*peer*/, const Header& header, protocol::Bytes payload) override {
    if (header.kind != Kind::kStatus) return Unexpected(header);
    answer_ = protocol::TextOf(payload);
    Succeed();
    return absl::OkStatus();
  }

  void OnGone(Peer& /*peer*/) override {}

  void OnTick() override {
    if (now() < options_.connect_timeout) return;
    Fail(absl::DeadlineExceededError(
        absl::StrCat("no answer within ", protocol::SecondsText(options_.connect_timeout))));
  }

  std::string answer_;
};

}  // namespace

absl::StatusOr<std::string> AskStatus(const std::string& endpoint,
                                      std::chrono::milliseconds timeout, const JobOptions& job) {
  StatusAsker asker(timeout);
  // The question gives nothing away, so whether another user may ask is left to the pserver.
  JobOptions options = job;
  options.insecure = transport::CredentialsPath(job).empty();
  ASSIGN_OR_RETURN(std::unique_ptr<transport::Network> network,
                   transport::Network::Start(asker, -1, options));
  network->Dial(0, endpoint, /*patient=*/false);
  network->WaitUntil([&] { return asker.outcome().has_value(); });
  network.reset();
  RETURN_IF_ERROR(*asker.outcome());
  return asker.answer();
}

}  // namespace blockmap

#include "base/status.h"
#include "runtime/pserver/pserver.h"
#include "runtime/transport/credentials.h"
#include "runtime/transport/network.h"
#include "runtime/wire/text.h"

namespace blockmap {
namespace {

class StatusAsker final : private connection::Handler {
 public:
  explicit StatusAsker(const JobOptions& options) : node_(options, *this, reporter_) {}

  connection::Node& node() { return node_; }
  const wire::Status& answer() const { return answer_; }

 private:
  void OnOpened(connection::Connection& pserver) override {
    pserver.Identify(pserver.peer(), "the pserver");
    pserver.set_state(connection::Connection::State::kMember);
    pserver.max_message_bytes = wire::kMaxStatusBytes;
    const wire::Message message;
    message->mutable_ask_status();
    pserver.Send(*message);
  }

  void OnDialFailed(int /*line*/, const std::string& reason) override {
    node_.Fail(absl::UnavailableError(absl::StrCat("no answer: ", reason)));
  }

  absl::Status OnControl(connection::Connection& /*pserver*/,
                         const connection::Envelope& envelope) override {
    if (!envelope.message.has_status()) return wire::Unexpected(envelope.message);
    answer_ = envelope.message.status();
    node_.Succeed();
    return absl::OkStatus();
  }

  void OnTick() override {
    const std::chrono::milliseconds timeout = node_.options().connect_timeout;
    if (node_.now() < timeout) return;
    node_.Fail(absl::DeadlineExceededError("no answer within " + wire::SecondsText(timeout)));
  }

  SilentReporter reporter_;
  connection::Node node_;
  wire::Status answer_;
};

}  // namespace

absl::Status AskStatus(const std::string& endpoint, std::chrono::milliseconds timeout,
                       const JobOptions& job, wire::Status& status) {
  // The question gives nothing away, so whether another user may ask is left to the pserver.
  StatusAsker asker({.connect_timeout = timeout,
                     .failure_timeout = 2 * timeout,
                     .credentials = transport::CredentialsPath(job),
                     .insecure = transport::CredentialsPath(job).empty()});
  ASSIGN_OR_RETURN(std::unique_ptr<transport::Network> network,
                   transport::Network::Start(asker.node(), {}));
  network->Dial(0, endpoint, /*is_patient=*/false);
  network->WaitUntil([&] { return asker.node().outcome().has_value(); });
  network.reset();
  status = asker.answer();
  return *asker.node().outcome();
}

}  // namespace blockmap

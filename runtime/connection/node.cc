#include "runtime/connection/node.h"

#include <algorithm>

#include "base/log.h"
#include "base/status.h"
#include "runtime/job/token.h"
#include "runtime/wire/text.h"

namespace blockmap::connection {
namespace {

absl::Status BlamingPeer(const Connection& connection, absl::Status failure) {
  return connection.peer() ? Blaming(*connection.peer(), std::move(failure)) : failure;
}

absl::Status FailureIn(const wire::Abort& abort, const Connection& sender) {
  absl::Status failure = absl::AbortedError(wire::Printable(abort.reason()));
  return abort.has_culprit() ? Blaming(wire::Decode(abort.culprit()), std::move(failure))
                             : BlamingPeer(sender, std::move(failure));
}

}  // namespace

Node::Node(JobOptions options, Handler& handler, Reporter& reporter)
    : options_(std::move(options)),
      handler_(handler),
      reporter_(reporter),
      process_token_(RandomToken()),
      resumer_(connections_, reporter) {}

std::chrono::milliseconds Node::ping_period() const {
  // A ping also says whom a pserver waits for, which must be known before a step times out.
  const std::chrono::milliseconds shortest =
      std::min(options_.failure_timeout, options_.step_timeout.value_or(options_.failure_timeout));
  return std::max(shortest / 5, std::chrono::milliseconds(1));
}

Duration Node::tick_period() const {
  return std::clamp<Duration>(Duration(ping_period()) / 4, std::chrono::milliseconds(1),
                              std::chrono::milliseconds(50));
}

Duration Node::report_period() const {
  return std::min<Duration>(Duration(options_.failure_timeout) * 3 / 2, std::chrono::seconds(30));
}

void Node::SetTime(Duration now) {
  now_ = now;
  if (now - last_tick_ < tick_period()) return;
  // After a long gap it is this process that was stopped or starved, and peers are not to blame.
  const Duration elapsed =
      std::min<Duration>(now - last_tick_, Duration(options_.failure_timeout) / 5);
  last_tick_ = now;
  const bool had_outcome = outcome_.has_value();
  for (const std::unique_ptr<Connection>& connection : connections_) {
    Tick(*connection, elapsed);
    // Peers that are only now told of a failure have used up none of their time to hear it.
    if (outcome_.has_value() != had_outcome) break;
  }
  if (!outcome_) handler_.OnTick();
}

void Node::Tick(Connection& connection, Duration elapsed) {
  if (connection.state() == Connection::State::kClosed) return;
  if (connection.state() == Connection::State::kStranger || !connection.is_open()) {
    if ((connection.patience -= elapsed) <= Duration::zero()) Drop(connection);
    return;
  }
  const bool is_ping_due = connection.heartbeat().Advance(elapsed);
  if (connection.heartbeat().is_dead()) {
    if (connection.link() == nullptr && !resumer_.was_closed_for_silence(connection)) {
      return GiveUpOn(connection, connection.name() + " is gone: its connection was closed, " +
                                      "and was not made again");
    }
    return GiveUpOn(connection, absl::StrCat(connection.name(), " has been silent for ",
                                             wire::SecondsText(connection.heartbeat().silence()),
                                             ": it is stopped, dead or cut off"));
  }
  resumer_.Tick(connection);
  if (!is_ping_due) return;
  const wire::Message message;
  handler_.FillPing(connection, *message->mutable_ping());
  connection.Send(*message);
}

void Node::Settle() {
  if (!outcome_) handler_.Advance();
  for (Connection* connection : unflushed_) connection->FlushNow();
  unflushed_.clear();
  if (!std::exchange(may_have_garbage_, false)) return;
  std::erase_if(connections_, [&](const std::unique_ptr<Connection>& connection) {
    if (connection->state() != Connection::State::kClosed || connection->link() != nullptr) {
      return false;
    }
    resumer_.Forget(*connection);
    return true;
  });
}

void Node::NoteObstacle(const std::string& obstacle) {
  if (obstacle_.empty()) reporter_.Warning(obstacle);
  obstacle_ = "; " + obstacle;
}

int Node::Dial(int pserver, const std::string& endpoint, bool is_patient) {
  lines_[++last_line_] = pserver;
  dial_(last_line_, pserver, endpoint, is_patient);
  return last_line_;
}

void Node::MakeErrand(Connection& connection, int64_t ping_milliseconds) {
  connection.is_errand = true;
  connection.max_held_bytes = 2 * wire::kMaxPlanBytes;
  connection.set_state(Connection::State::kGuest);
  connection.max_message_bytes = wire::kMaxMemberMessageBytes;
  connection.heartbeat().PingEvery(ping_milliseconds);
}

void Node::OpenErrand(Connection& connection) const {
  MakeErrand(connection, ping_period().count());
  const wire::Message message;
  message->mutable_errand()->set_ping_milliseconds(ping_period().count());
  connection.Send(*message);
}

void Node::HangUp(int line) {
  if (lines_.erase(line) == 0) return;
  for (const std::unique_ptr<Connection>& connection : connections_) {
    if (connection->line() == line) Drop(*connection);
  }
}

void Node::NobodyListens(int line) {
  if (!WantsLine(line)) return;
  Connection* const known = resumer_.FindSuspended(line);
  if (known == nullptr) return handler_.OnNobodyListens(line);
  // It may be a proxy that is down, so a job that depends on the peer waits on.
  if (handler_.CanLose(*known)) GiveUpOn(*known, known->name() + " is gone: its port is closed");
}

bool Node::has_ending_links() const {
  return std::ranges::any_of(connections_, [](const std::unique_ptr<Connection>& each) {
    return each->state() == Connection::State::kClosed && each->link() != nullptr;
  });
}

void Node::Opened(Link& link, std::optional<int> line) {
  VLOG(1) << (line ? "connected to " : "called by ") << link.address();
  Connection& connection = *connections_.emplace_back(std::make_unique<Connection>(
      link, line, Heartbeat(options_.failure_timeout, ping_period()), unflushed_));
  connection.patience = options_.failure_timeout;
  if (outcome_) return SendAbort(connection);
  if (!line) return handler_.OnOpened(connection);
  if (!WantsLine(*line)) return Drop(connection);
  if (resumer_.IsFirstLinkOf(*line)) {
    connection.Identify(ProcessId::Pserver(lines_.at(*line)), connection.name());
    return handler_.OnOpened(connection);
  }
  connection.patience /= 5;  // There must be time left for another attempt.
  if (!resumer_.Ask(connection)) Drop(connection);
}

void Node::SendHello(Connection& pserver, wire::Hello hello) const {
  pserver.set_incarnation(RandomToken());
  hello.set_pserver(pserver.peer()->index);
  hello.set_incarnation(pserver.incarnation());
  hello.set_process(process_token_);
  hello.set_ping_milliseconds(ping_period().count());
  const wire::Message message;
  *message->mutable_hello() = std::move(hello);
  pserver.Send(*message);
}

void Node::Receive(Link& link, wire::Bytes& bytes, std::vector<wire::Copy>& copies) {
  if (!bytes.empty()) link.connection().heartbeat().NoteHeard();
  while (true) {
    // A frame may hand the link to another connection.
    Connection& connection = link.connection();
    if (connection.state() == Connection::State::kClosed) connection.decoder().DropAll();
    switch (connection.decoder().Next(bytes, copies)) {
      case wire::Decoder::Event::kNone:
        return;
      case wire::Decoder::Event::kHeader:
        Reject(connection, OnHeader(connection));
        break;
      case wire::Decoder::Event::kStart:
        if (connection.is_open()) Reject(connection, OnStart(connection));
        break;
      case wire::Decoder::Event::kFrame:
        Reject(connection, OnFrame(connection));
        break;
    }
    may_have_garbage_ |= &link.connection() != &connection;
  }
}

absl::Status Node::OnHeader(Connection& connection) {
  const wire::Header& header = connection.decoder().header();
  const bool is_control = header.kind == wire::Kind::kControl;
  absl::Status fault;
  if (header.payload_bytes < 0 || (!is_control && header.message_bytes > 0) ||
      resumer_.is_queued(connection)) {
    fault = wire::Unexpected(header);
  } else if (header.message_bytes > connection.max_message_bytes) {
    fault = BadInput("a message has ", header.message_bytes, " bytes, and may have ",
                     connection.max_message_bytes);
  }
  if (!fault.ok()) connection.decoder().DropAll();
  return fault;
}

absl::Status Node::OnStart(Connection& connection) {
  wire::Decoder& decoder = connection.decoder();
  const wire::Header& header = decoder.header();
  if (header.kind != wire::Kind::kControl) {
    if (connection.state() != Connection::State::kMember) return wire::Unexpected(header);
    ASSIGN_OR_RETURN(wire::Destination destination, handler_.PlaceData(connection, header));
    if (std::ssize(destination.bytes) != header.payload_bytes) return wire::Unexpected(header);
    decoder.ReceiveInto(std::move(destination));
    return absl::OkStatus();
  }
  if (header.payload_bytes == 0) return absl::OkStatus();
  const wire::Message message;
  if (!message.Parse(decoder.message()) || resumer_.has_asked(connection)) {
    return wire::Unexpected(header);
  }
  ASSIGN_OR_RETURN(const int64_t max_bytes,
                   handler_.AdmitAttachment(connection, {*message, header.request}));
  if (max_bytes == 0) return wire::Unexpected(*message);
  if (header.payload_bytes > max_bytes) {
    return BadInput("an attachment has ", header.payload_bytes, " bytes, and may have ", max_bytes);
  }
  connection.attachment = std::make_shared<wire::Buffer>();
  decoder.ReceiveInto({connection.attachment->Resize(header.payload_bytes), connection.attachment});
  return absl::OkStatus();
}

absl::Status Node::OnFrame(Connection& connection) {
  const wire::Header header = connection.decoder().header();
  if (header.kind != wire::Kind::kControl) {
    if (!connection.is_open()) return absl::OkStatus();
    VLOG(2) << "from " << connection.name() << ": " << wire::Describe(header);
    RETURN_IF_ERROR(handler_.OnData(connection, header));
  } else {
    const wire::Message message;
    if (!message.Parse(connection.decoder().message())) return wire::Unexpected(header);
    VLOG(2) << "from " << connection.name() << ": " << wire::Describe(*message);
    const Envelope envelope = {*message, header.request, std::move(connection.attachment)};
    if (connection.is_open()) RETURN_IF_ERROR(OnControl(connection, envelope));
    if (wire::IsLast(*message)) Drop(connection);
  }
  if (connection.max_held_bytes && connection.outbox().held_bytes() > *connection.max_held_bytes) {
    return BadInput("it asks for more than the plan holds, and does not take the answers");
  }
  return absl::OkStatus();
}

absl::Status Node::OnControl(Connection& connection, const Envelope& envelope) {
  const wire::Control& message = envelope.message;
  if (resumer_.has_asked(connection)) return OnAnswerToResume(connection, message);
  if (message.has_resume() && connection.state() == Connection::State::kStranger) {
    // Callers try this whenever an epoch has ended, so a refusal is not worth a line of the log.
    const absl::Status status = resumer_.OnResume(connection, message.resume());
    if (!status.ok()) Refuse(connection, status);
    return absl::OkStatus();
  }
  if (message.has_ack() && connection.can_resume()) {
    return connection.outbox().Acknowledge(message.ack().received_bytes())
               ? absl::OkStatus()
               : wire::Unexpected(message);
  }
  if (message.has_ping() && connection.is_errand) return absl::OkStatus();
  if (message.has_abort()) {
    OnAbort(connection, message.abort());
  } else if (message.has_refuse() && connection.is_dialed() && !connection.is_errand) {
    Drop(connection);
    Fail(BadInput(connection.name(),
                  " refuses this process: ", wire::Printable(message.refuse().text())));
  } else {
    return handler_.OnControl(connection, envelope);
  }
  return absl::OkStatus();
}

absl::Status Node::OnAnswerToResume(Connection& fresh, const wire::Control& message) {
  Connection* const known = resumer_.FindSuspended(*fresh.line());
  if (known != nullptr && message.has_resumed()) {
    return resumer_.OnResumed(*known, fresh, message.resumed());
  }
  Drop(fresh);
  if (known == nullptr) return absl::OkStatus();
  if (message.has_abort() && !handler_.CanLose(*known)) Fail(FailureIn(message.abort(), *known));
  const std::string why =
      wire::Printable(message.has_abort() ? message.abort().reason() : message.refuse().text());
  GiveUpOn(*known, absl::StrCat(known->name(), " does not take this process back: ", why));
  return absl::OkStatus();
}

void Node::OnAbort(Connection& connection, const wire::Abort& abort) {
  if (abort.is_left_out()) return Drop(connection);
  const absl::Status failure = FailureIn(abort, connection);
  const Connection::State state = connection.state();
  if (state == Connection::State::kMember && abort.is_cut_off() &&
      connection.peer()->role == ProcessId::Role::kTrainer && handler_.CanLose(connection)) {
    return GiveUpOn(connection,
                    absl::StrCat(connection.name(), " has left, since ", failure.message()));
  }
  if (state == Connection::State::kGuest && !connection.is_errand) {
    reporter_.Info(absl::StrCat(connection.name(), " left before joining: ", failure.message()));
  }
  // First, or the handler would take this for a loss, and hang up on the others without a word.
  if (state == Connection::State::kMember) Fail(failure);
  Drop(connection);
}

void Node::Reject(Connection& connection, const absl::Status& fault) {
  if (fault.ok() || !connection.is_open()) return;
  if (connection.state() == Connection::State::kMember) {
    return Fail(
        BlamingPeer(connection, absl::AbortedError(absl::StrCat(
                                    connection.name(), " sent a bad message: ", fault.message()))));
  }
  reporter_.Info(absl::StrCat("refused ", connection.name(), ": ", fault.message()));
  Refuse(connection, fault);
}

void Node::Refuse(Connection& connection, const absl::Status& fault) {
  const wire::Message message;
  message->mutable_refuse()->set_text(wire::Shortened(fault.message()));
  Close(connection, *message);
}

void Node::Lost(Link& link, const std::string& reason) {
  Connection& connection = link.connection();
  VLOG(1) << "the link with " << connection.name() << " has ended: " << reason;
  connection.Detach();
  may_have_garbage_ = true;
  resumer_.OnLost(connection);
  if (!connection.can_resume()) {
    GiveUpOn(connection, absl::StrCat(connection.name(), " is gone: ", reason));
  }
}

void Node::GiveUpOn(Connection& connection, const std::string& why) {
  const bool was_member = connection.state() == Connection::State::kMember;
  const bool goes_on = was_member && handler_.CanLose(connection);
  Drop(connection);
  if (goes_on) return handler_.OnLost(connection, why);
  if (was_member) Fail(BlamingPeer(connection, absl::UnavailableError(why)));
}

void Node::Retire(Connection& connection, Connection::State state) {
  const bool was_open = connection.is_open();
  connection.set_state(state);
  // One that was dialed and has no peer was only to resume another.
  if (!was_open || (connection.is_dialed() && !connection.peer())) return;
  if (connection.is_dialed()) lines_.erase(*connection.line());
  handler_.OnGone(connection);
}

void Node::Drop(Connection& connection) {
  if (connection.state() == Connection::State::kClosed) return;
  Retire(connection, Connection::State::kClosed);
  may_have_garbage_ = true;
  if (connection.link() != nullptr) connection.link()->Close();
}

void Node::Close(Connection& connection, const wire::Control& last_message) {
  if (!connection.is_open()) return;
  if (connection.link() == nullptr) return Drop(connection);
  if (last_message.has_abort()) connection.outbox().DropUnsent();
  connection.Send(last_message);
  connection.patience = Duration(options_.failure_timeout) / (last_message.has_bye() ? 1 : 10);
  Retire(connection, Connection::State::kClosing);
}

void Node::SendAbort(Connection& connection) {
  const wire::Message message;
  wire::Abort& abort = *message->mutable_abort();
  abort.set_reason(outcome_->ok() ? "the job is over" : wire::Shortened(outcome_->message()));
  abort.set_is_left_out(has_withdrawn_);
  abort.set_is_cut_off(absl::IsUnavailable(*outcome_));
  if (const std::optional<ProcessId> culprit = CulpritOf(*outcome_)) {
    wire::Encode(*culprit, *abort.mutable_culprit());
  }
  Close(connection, *message);
}

void Node::Fail(const absl::Status& failure) {
  if (outcome_) return;
  outcome_ = failure;
  reporter_.Failed(failure);
  for (const std::unique_ptr<Connection>& connection : connections_) SendAbort(*connection);
}

void Node::Withdraw() {
  if (outcome_) return;
  outcome_ = absl::OkStatus();
  has_withdrawn_ = true;
  for (const std::unique_ptr<Connection>& connection : connections_) SendAbort(*connection);
}

void Node::Succeed() {
  if (outcome_) return;
  outcome_ = absl::OkStatus();
  const wire::Message message;
  message->mutable_bye();
  for (const std::unique_ptr<Connection>& connection : connections_) {
    if (connection->state() == Connection::State::kStranger) Drop(*connection);
    Close(*connection, *message);
  }
}

}  // namespace blockmap::connection

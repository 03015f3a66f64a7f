#include "runtime/pserver/pserver_node.h"

#include <algorithm>

#include "base/status.h"
#include "runtime/job/dismissal.h"
#include "runtime/job/options.h"
#include "runtime/pserver/status_report.h"
#include "runtime/wire/text.h"

namespace blockmap::pserver {
namespace {

bool IsPserver(const Connection& connection) {
  return connection.peer()->role == ProcessId::Role::kPserver;
}

bool SharesTotals(const update::Shard& shard) {
  return std::ranges::any_of(shard.compiled().stages,
                             [](const update::Stage& stage) { return stage.participants > 0; });
}

// A trainer has one request for each block at a time, and the answers before it may still await
// their acknowledgement.
int64_t MaxHeldBytes(const update::Shard& shard) {
  int64_t bytes = 2 * StateLimitsOf(shard.map()).bytes + 4 * wire::kMaxRangeBytes;
  for (const OwnedBlock& owned : shard.arena().blocks) {
    bytes += 4 * (int64_t{sizeof(wire::Header)} +
                  (owned.variable->hashing ? wire::kMaxKeyBytes : owned.bytes()));
  }
  return bytes;
}

}  // namespace

PserverNode::PserverNode(const PserverSettings& settings, update::Shard& shard, PserverLog& log,
                         Trace& trace, Reporter& reporter)
    : settings_(settings),
      shard_(shard),
      map_(shard.map()),
      all_join_coordinator_(settings.files != nullptr || map_.mode == Mode::kAsync),
      dials_coordinator_(settings.index != 0 && (all_join_coordinator_ || SharesTotals(shard))),
      max_held_bytes_(MaxHeldBytes(shard)),
      max_broadcast_bytes_(StateLimitsOf(map_).bytes),
      node_(settings.job, *this, reporter),
      admission_(settings.index, shard, settings.start,
                 settings.files != nullptr ? &settings.files->options() : nullptr),
      server_({.index = settings.index,
               .staleness = settings.staleness,
               .slice_elements = settings.slice_elements,
               .has_init_file = settings.has_init_file,
               .awaits_start = all_join_coordinator_,
               .reports_trainers = settings.index == 0,
               .profile = settings.profile,
               .files = settings.files,
               .background = settings.background},
              node_, shard, log, trace),
      coordinator_(settings.index != 0 ? nullptr
                                       : std::make_unique<coordinator::Coordinator>(
                                             coordinator::CoordinatorSettings{
                                                 settings.staleness, all_join_coordinator_,
                                                 settings.folder, settings.background},
                                             map_, node_)),
      watchdog_(settings.index, map_, node_, server_, coordinator_.get()) {
  if (coordinator_) coordinator_->AddServer(0, to_server_);
  // The trainers may send a step before this pserver has met pserver 0. Its totals then wait here.
  if (coordinator_ || dials_coordinator_) server_.set_coordinator(&to_coordinator_);
  NoteAbsentPserver();
}

void PserverNode::NoteAbsentPserver() {
  std::optional<int> absent;
  if (dials_coordinator_ && !has_met_coordinator_) absent = 0;
  for (int index = 1; coordinator_ && all_join_coordinator_ && !absent; ++index) {
    if (index == std::ssize(map_.pservers)) break;
    if (!coordinator_->members().HasServerJoined(index)) absent = index;
  }
  watchdog_.set_absent_pserver(absent);
}

void PserverNode::OnOpened(Connection& connection) {
  if (!connection.is_dialed()) return;
  connection.Identify(connection.peer(), wire::PserverName(map_, 0));
  connection.set_state(Connection::State::kGuest);
  connection.max_message_bytes = coordinator::Totals::MaxMessageBytes(map_);
  node_.SendHello(connection, admission_.OwnHello());
}

// In a job of no steps pserver 0 may be done before this one reaches it, so this is no failure yet.
void PserverNode::OnDialFailed(int pserver, const std::string& reason) {
  node_.reporter().Info(
      absl::StrCat("cannot reach ", wire::PserverName(map_, pserver), ": ", reason));
}

bool PserverNode::CanLose(const Connection& connection) const {
  if (!IsPserver(connection)) {
    return map_.mode == Mode::kAsync || server_.trainers()[connection.peer()->index].is_finished;
  }
  // Once all trainers have finished and the last save is done, losing a pserver is harmless.
  return server_.trainers().all_have_finished() &&
         (coordinator_ ? coordinator_->has_saved_last() : !server_.saves().owes_shard());
}

void PserverNode::OnGone(Connection& connection) {
  if (!connection.peer()) return;
  const int index = connection.peer()->index;
  if (!IsPserver(connection)) {
    if (coordinator_ && coordinator_->members().trainers()[index].connection == &connection) {
      coordinator_->RemoveTrainer(index);
    }
    return server_.OnTrainerGone(connection);
  }
  const auto found = pservers_.find(index);
  if (found == pservers_.end() || found->second != &connection) return;
  pservers_.erase(found);
  coordinator_ ? coordinator_->RemoveServer(index) : server_.set_coordinator(nullptr);
}

bool PserverNode::IsCurrentTrainer(const Connection& connection) const {
  return connection.state() == Connection::State::kMember && !IsPserver(connection) &&
         server_.trainers()[connection.peer()->index].connection == &connection;
}

absl::StatusOr<int64_t> PserverNode::AdmitAttachment(Connection& connection,
                                                     const Envelope& envelope) {
  if (!IsCurrentTrainer(connection)) return 0;
  if (envelope.message.has_state()) return coordinator_ ? coordinator_->MaxStateBytes() : 0;
  if (envelope.message.has_broadcast()) return coordinator_ ? max_broadcast_bytes_ : 0;
  return server::StoreRequests::MaxWrittenBytes(envelope.message);
}

absl::StatusOr<wire::Destination> PserverNode::PlaceData(Connection& connection,
                                                         const wire::Header& header) {
  if (!IsCurrentTrainer(connection)) return wire::Unexpected(header);
  return server_.frames().PlaceData(connection.peer()->index, header);
}

absl::Status PserverNode::OnData(Connection& connection, const wire::Header& header) {
  return server_.frames().OnData(connection.peer()->index, header);
}

absl::Status PserverNode::OnControl(Connection& connection, const Envelope& envelope) {
  const wire::Control& message = envelope.message;
  if (connection.state() == Connection::State::kStranger) {
    return OnStrangerMessage(connection, message);
  }
  if (message.has_ping()) return watchdog_.OnPing(connection, message);
  if (connection.state() == Connection::State::kGuest) return OnGuestMessage(connection, message);
  if (IsPserver(connection)) return OnPserverMessage(connection, message);
  if (!IsCurrentTrainer(connection)) return wire::Unexpected(message);
  return OnTrainerMessage(connection.peer()->index, envelope);
}

void PserverNode::FillStatus(wire::Status& status) const {
  status.set_text(wire::Shortened(watchdog_.StatusLine()));
  pserver::FillStatus(server_, shard_, status);
}

absl::Status PserverNode::OnStrangerMessage(Connection& connection, const wire::Control& message) {
  if (message.has_hello()) return OnHello(connection, message.hello());
  if (!message.has_ask_status()) return wire::Unexpected(message);
  const wire::Message answer;
  FillStatus(*answer->mutable_status());
  node_.Close(connection, *answer);
  return absl::OkStatus();
}

absl::Status PserverNode::OnHello(Connection& connection, const wire::Hello& hello) {
  RETURN_IF_ERROR(admission_.Check(hello));
  const ProcessId sender = wire::Decode(hello.sender());
  const bool is_pserver = hello.sender().is_pserver();
  RETURN_IF_ERROR(is_pserver ? AdmitPserver(connection, sender.index)
                             : server_.trainers().Admit(sender.index, connection, hello.batches()));
  connection.Identify(sender, is_pserver ? wire::PserverName(map_, sender.index) : sender.Name());
  connection.set_incarnation(hello.incarnation());
  connection.set_state(Connection::State::kGuest);
  connection.heartbeat().PingEvery(hello.ping_milliseconds());
  connection.max_message_bytes =
      is_pserver ? coordinator::Totals::MaxMessageBytes(map_) : wire::kMaxMemberMessageBytes;
  connection.max_held_bytes = max_held_bytes_;
  const wire::Message message;
  admission_.Describe(*message->mutable_welcome());
  message->mutable_welcome()->set_ping_milliseconds(node_.ping_period().count());
  message->mutable_welcome()->set_epoch(server_.epoch());
  connection.Send(*message);
  return absl::OkStatus();
}

absl::Status PserverNode::AdmitPserver(Connection& connection, int index) {
  const ProcessId sender = ProcessId::Pserver(index);
  const bool has_joined = coordinator_->members().HasServerJoined(index);
  const auto earlier = pservers_.find(index);
  if (!has_joined && earlier == pservers_.end()) {
    pservers_[index] = &connection;
    return absl::OkStatus();
  }
  if (has_joined && earlier != pservers_.end() && earlier->second->is_faltering()) {
    node_.Fail(Blaming(
        sender, absl::AbortedError(sender.Name() + " was started again alone, and has lost the "
                                                   "job's values; start all processes again")));
  }
  return BadInput("the job has a ", sender.Name(),
                  " already; give each process an index of its own");
}

absl::Status PserverNode::OnGuestMessage(Connection& connection, const wire::Control& message) {
  if (message.has_bye()) return absl::OkStatus();
  if (connection.is_dialed()) return OnWelcome(connection, message);
  if (!message.has_join()) return wire::Unexpected(message);
  connection.set_state(Connection::State::kMember);
  const int index = connection.peer()->index;
  if (IsPserver(connection)) {
    coordinator_->AddServer(index, connection);
    NoteAbsentPserver();
    return absl::OkStatus();
  }
  if (!std::exchange(has_any_trainer_joined_, true) && settings_.watches_dismissal) {
    WatchDismissal();
  }
  server_.OnTrainerJoined(connection);
  watchdog_.OnTrainerJoined();
  if (coordinator_) coordinator_->AddTrainer(index, connection);
  return absl::OkStatus();
}

absl::Status PserverNode::OnWelcome(Connection& connection, const wire::Control& message) {
  if (!message.has_welcome()) return wire::Unexpected(message);
  if (message.welcome().keeps_checkpoints() != server_.saves().is_enabled()) {
    node_.Fail(BadInput("only one of pserver 0 and pserver ", settings_.index,
                        " has --checkpoints; give it to every pserver"));
    return absl::OkStatus();
  }
  connection.heartbeat().PingEvery(message.welcome().ping_milliseconds());
  connection.set_state(Connection::State::kMember);
  const wire::Message join;
  join->mutable_join();
  connection.Send(*join);
  pservers_[0] = &connection;
  has_met_coordinator_ = true;
  to_coordinator_.Deliver([&](const wire::Control& early) { connection.Send(early); });
  server_.set_coordinator(&connection);
  NoteAbsentPserver();
  return absl::OkStatus();
}

absl::Status PserverNode::OnPserverMessage(Connection& connection, const wire::Control& message) {
  if (message.has_bye()) {
    return coordinator_ && !HasSavedLast() ? wire::Unexpected(message) : absl::OkStatus();
  }
  return coordinator_ ? coordinator_->OnServerMessage(connection.peer()->index, message)
                      : server_.OnCoordinatorMessage(message);
}

absl::Status PserverNode::OnTrainerMessage(int rank, const Envelope& envelope) {
  if (!coordinator_ || !coordinator::Coordinator::IsFor(envelope.message)) {
    return server_.frames().OnControl(rank, envelope);
  }
  server_.ReportTrainers();
  DeliverToCoordinator();
  return node_.outcome() ? absl::OkStatus() : coordinator_->OnTrainerMessage(rank, envelope);
}

// The server and the coordinator can disagree only if another process has misled one of them.
void PserverNode::FailUnlessOk(const absl::Status& status) {
  if (!status.ok()) node_.Fail(absl::InternalError(status.message()));
}

void PserverNode::DeliverToCoordinator() {
  to_coordinator_.Deliver([this](const wire::Control& message) {
    if (!node_.outcome()) FailUnlessOk(coordinator_->OnServerMessage(0, message));
  });
}

void PserverNode::OnTick() {
  const SaveRequest request =
      settings_.take_save_request ? settings_.take_save_request() : SaveRequest::kNone;
  const bool and_stop = request == SaveRequest::kSaveAndStop;
  if (and_stop && dials_coordinator_ && !has_met_coordinator_) {
    return node_.Fail(absl::CancelledError("the job was told to stop before it had taken a step"));
  }
  if (request != SaveRequest::kNone) server_.saves().AskForSave(and_stop);
  if (!node_.outcome()) watchdog_.Tick(IsDismissed());
}

bool PserverNode::HasSavedLast() const {
  if (coordinator_) return coordinator_->has_saved_last();
  return !server_.saves().is_enabled() || pservers_.empty();  // Pserver 0 says Bye when it has.
}

void PserverNode::Advance() {
  server_.Advance();
  while (coordinator_ && !node_.outcome()) {
    DeliverToCoordinator();
    if (!node_.outcome()) coordinator_->Advance();
    if (to_server_.empty()) break;
    to_server_.Deliver([this](const wire::Control& message) {
      if (!node_.outcome()) FailUnlessOk(server_.OnCoordinatorMessage(message));
    });
    if (!node_.outcome()) server_.Advance();
  }
  if (!server_.is_serving() || !server_.trainers().all_have_left() || !HasSavedLast()) return;
  absl::Status outcome = coordinator_ ? coordinator_->save_failure() : absl::OkStatus();
  outcome.Update(server_.trainers().unfinished());
  outcome.ok() ? node_.Succeed() : node_.Fail(outcome);
}

}  // namespace blockmap::pserver

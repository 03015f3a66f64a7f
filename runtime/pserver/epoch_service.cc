#include "runtime/pserver/epoch_service.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "runtime/connection/epochs.h"
#include "runtime/job/dismissal.h"
#include "runtime/job/options.h"
#include "runtime/pserver/admission.h"
#include "runtime/wire/text.h"

namespace blockmap::pserver {
namespace {

bool IsPserver(const Connection& connection) {
  return connection.peer()->role == ProcessId::Role::kPserver;
}

// A pserver that has yet to join a job cannot check the ranks of its callers.
bool IsStray(const Connection& connection, const BlockMap& map) {
  return !IsPserver(connection) && !CheckRank(map, connection.peer()->index).ok();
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

bool AwaitsStart(const Charter& charter, const Share& share) {
  return share.files != nullptr || share.map.mode == Mode::kAsync ||
         IsResilient(charter, share.map);
}

EpochService::EpochService(const Context& context, Share& share, wire::Epoch epoch,
                           coordinator::Records& records)
    : context_(context),
      node_(context.node),
      share_(share),
      epoch_(std::move(epoch)),
      is_resilient_(IsResilient(*context.charter, share.map)),
      all_join_coordinator_(!is_first() || AwaitsStart(*context.charter, share)),
      dials_coordinator_(context.settings.index != epoch_.coordinator() &&
                         (all_join_coordinator_ || SharesTotals(*share.shard))),
      max_state_bytes_(StateLimitsOf(share.map).bytes),
      background_(*context.settings.background),
      coordinator_(context.settings.index != epoch_.coordinator()
                       ? nullptr
                       : std::make_unique<coordinator::Coordinator>(
                             coordinator::CoordinatorSettings{epoch_, context.settings.staleness,
                                                              all_join_coordinator_,
                                                              share.folder.get(), &background_},
                             share.map, node_, records)),
      watchdog_(context.settings.index, share.map, node_, server(), coordinator_.get()),
      has_started_(!all_join_coordinator_) {
  if (coordinator_) coordinator_->AddServer(epoch_.coordinator(), to_server_);
  // The trainers may send a step before this pserver has met the coordinator. Its totals then wait.
  if (is_first() && (coordinator_ || dials_coordinator_))
    server().set_coordinator(&to_coordinator_);
  NoteAbsentPserver();
}

void EpochService::Begin() {
  if (!dials_coordinator_) return;
  line_ = node_.Dial(epoch_.coordinator(), epoch_.endpoints(epoch_.coordinator()));
}

void EpochService::End() {
  background_.End();
  server().Suspend();
  node_.HangUp(line_);
  for (const auto& each : std::exchange(pservers_, {})) node_.Drop(*each.second);
  if (!coordinator_) return;
  coordinator_->Retire();
  if (share_.folder) background_.Run([this] { share_.folder->Release(); });
}

void EpochService::NoteAbsentPserver() {
  if (!is_first()) return;
  std::optional<int> absent;
  if (dials_coordinator_ && !has_met_coordinator_) absent = 0;
  for (int index = 1; coordinator_ && all_join_coordinator_ && !absent; ++index) {
    if (index == epoch_.endpoints_size()) break;
    if (!coordinator_->members().HasServerJoined(index)) absent = index;
  }
  watchdog_.set_absent_pserver(absent);
}

absl::Status EpochService::AdmitTrainer(Connection& trainer, const wire::Hello& hello) const {
  RETURN_IF_ERROR(server().trainers().Admit(hello.sender().index(), trainer, hello.batches()));
  trainer.max_held_bytes = MaxHeldBytes(*share_.shard) + (is_first() ? 0 : 4 * max_state_bytes_);
  return absl::OkStatus();
}

void EpochService::OnTrainerJoined(Connection& trainer) {
  if (coordinator_) coordinator_->AddTrainer(trainer.peer()->index, trainer);
}

void EpochService::ServeTrainer(Connection& trainer, const wire::Join& join) {
  server().OnTrainerJoined(trainer, join);
  watchdog_.OnTrainerJoined();
}

void EpochService::OnOpened(Connection& connection) {
  connection.Identify(connection.peer(), wire::PserverName(share_.map, epoch_.coordinator()));
  connection.set_state(Connection::State::kGuest);
  connection.max_message_bytes = coordinator::Totals::MaxMessageBytes(share_.map);
  node_.SendHello(connection, OwnHello(context_, epoch_));
}

absl::Status EpochService::OnPserverHello(Connection& connection, const wire::Hello& hello) {
  const int index = hello.sender().index();
  const ProcessId sender = ProcessId::Pserver(index);
  if (!coordinator_ || index >= epoch_.is_present_size() || !epoch_.is_present(index)) {
    return BadInput("the pserver expects no ", sender.Name());
  }
  const bool has_joined = coordinator_->members().HasServerJoined(index);
  const auto earlier = pservers_.find(index);
  if (!has_joined && earlier == pservers_.end()) {
    pservers_[index] = &connection;
    connection.Identify(sender, wire::PserverName(share_.map, index));
    connection.set_state(Connection::State::kGuest);
    connection.max_message_bytes = coordinator::Totals::MaxMessageBytes(share_.map);
    connection.max_held_bytes = MaxHeldBytes(*share_.shard);
    SendWelcome(context_, share_, epoch_, hello, connection);
    return absl::OkStatus();
  }
  if (!is_first() || (has_joined && share_.map.replicas > 1)) {
    node_.Drop(connection);  // It calls again, or is filled once the earlier one is missed.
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

bool EpochService::CanLose(const Connection& connection) const {
  if (!IsPserver(connection)) {
    return share_.map.mode == Mode::kAsync ||
           server().trainers()[connection.peer()->index].is_finished;
  }
  // Once all trainers have finished and the last save is done, losing a pserver is harmless.
  return server().trainers().all_have_finished() &&
         (coordinator_ ? coordinator_->has_saved_last() : !server().saves().owes_shard());
}

void EpochService::OnGone(Connection& connection) {
  const int index = connection.peer()->index;
  if (IsStray(connection, share_.map)) return;
  if (!IsPserver(connection)) {
    if (IsCoordinatorsTrainer(connection)) coordinator_->RemoveTrainer(index);
    const server::TrainerSlot& slot = server().trainers()[index];
    if (slot.connection == &connection || slot.successor == &connection) {
      server().OnTrainerGone(connection);
    }
    return;
  }
  if (connection.line() == line_) line_ = 0;
  joined_.erase(&connection);
  const auto found = pservers_.find(index);
  if (found == pservers_.end() || found->second != &connection) return;
  pservers_.erase(found);
  coordinator_ ? coordinator_->RemoveServer(index) : server().set_coordinator(nullptr);
}

bool EpochService::IsCurrentTrainer(const Connection& connection) const {
  return connection.state() == Connection::State::kMember && !IsPserver(connection) &&
         server().trainers()[connection.peer()->index].connection == &connection;
}

bool EpochService::IsCoordinatorsTrainer(const Connection& connection) const {
  return coordinator_ && !IsPserver(connection) &&
         coordinator_->members().trainers()[connection.peer()->index].connection == &connection;
}

int64_t EpochService::AdmitAttachment(const Connection& connection,
                                      const wire::Control& message) const {
  if (message.has_state() || message.has_broadcast()) {
    const bool is_kept = message.has_broadcast() ||
                         (message.state().has_point() ? context_.charter->replaces_trainers
                                                      : share_.files != nullptr);
    return is_kept && IsCoordinatorsTrainer(connection) ? max_state_bytes_ : 0;
  }
  return IsCurrentTrainer(connection) ? server::StoreRequests::MaxWrittenBytes(message) : 0;
}

absl::StatusOr<wire::Destination> EpochService::PlaceData(const Connection& connection,
                                                          const wire::Header& header) const {
  if (!IsCurrentTrainer(connection)) return wire::Unexpected(header);
  return server().frames().PlaceData(connection.peer()->index, header);
}

absl::Status EpochService::OnControl(Connection& connection, const Envelope& envelope) {
  const wire::Control& message = envelope.message;
  if (message.has_ping()) return watchdog_.OnPing(connection, message);
  const bool is_guest = connection.state() == Connection::State::kGuest;
  if (is_guest && message.has_bye()) return absl::OkStatus();
  if (!IsPserver(connection)) return OnTrainerMessage(connection, envelope);
  if (!is_guest) return OnPserverMessage(connection, message);
  if (connection.is_dialed()) return OnWelcome(connection, message);
  if (!message.has_join()) return wire::Unexpected(message);
  connection.set_state(Connection::State::kMember);
  joined_.insert(&connection);
  coordinator_->AddServer(connection.peer()->index, connection);
  NoteAbsentPserver();
  return absl::OkStatus();
}

absl::Status EpochService::OnWelcome(Connection& connection, const wire::Control& message) {
  if (!message.has_welcome()) return wire::Unexpected(message);
  const wire::Welcome& welcome = message.welcome();
  const char* flag = nullptr;
  if (welcome.replaces_trainers() != context_.charter->replaces_trainers)
    flag = "--replace-trainers";
  if (welcome.keeps_checkpoints() != server().saves().is_enabled()) flag = "--checkpoints";
  if (flag != nullptr) {
    node_.Fail(BadInput("only one of pserver ", epoch_.coordinator(), " and pserver ",
                        context_.settings.index, " has ", flag, "; give it to every pserver"));
    return absl::OkStatus();
  }
  connection.heartbeat().PingEvery(welcome.ping_milliseconds());
  connection.set_state(Connection::State::kMember);
  const wire::Message join;
  join->mutable_join();
  connection.Send(*join);
  pservers_[epoch_.coordinator()] = &connection;
  joined_.insert(&connection);
  has_met_coordinator_ = true;
  to_coordinator_.Deliver([&](const wire::Control& early) { connection.Send(early); });
  if (is_first()) server().set_coordinator(&connection);
  NoteAbsentPserver();
  return absl::OkStatus();
}

absl::Status EpochService::OnPserverMessage(Connection& connection, const wire::Control& message) {
  if (message.has_bye()) {
    return coordinator_ && !HasSavedLast() ? wire::Unexpected(message) : absl::OkStatus();
  }
  return coordinator_ ? coordinator_->OnServerMessage(connection.peer()->index, message)
                      : OnCoordinatorMessage(message);
}

// In a later epoch the server says nothing before its Start, since the rest of a step that it is
// applying belongs to no coordinator until then.
absl::Status EpochService::OnCoordinatorMessage(const wire::Control& message) {
  if (message.has_start() && !is_first()) {
    wire::Epoch told = message.start().epoch();
    told.set_reason(epoch_.reason());
    if (has_started_ || told.SerializeAsString() != epoch_.SerializeAsString()) {
      return wire::Unexpected(message);
    }
    epoch_.set_reason(message.start().epoch().reason());
    server().set_coordinator(coordinator_ ? static_cast<wire::Channel*>(&to_coordinator_)
                                          : pservers_.at(epoch_.coordinator()));
  }
  has_started_ |= message.has_start();
  return server().OnCoordinatorMessage(message);
}

absl::Status EpochService::OnTrainerMessage(Connection& connection, const Envelope& envelope) {
  const int rank = connection.peer()->index;
  if (!IsCoordinatorsTrainer(connection) || !coordinator::Coordinator::IsFor(envelope.message)) {
    if (!IsCurrentTrainer(connection)) return wire::Unexpected(envelope.message);
    return server().frames().OnControl(rank, envelope);
  }
  server().ReportTrainers();
  DeliverToCoordinator();
  return node_.outcome() ? absl::OkStatus() : coordinator_->OnTrainerMessage(rank, envelope);
}

void EpochService::FillPing(const Connection& connection, wire::Ping& ping) const {
  if (!server().is_suspended() && !IsStray(connection, share_.map))
    watchdog_.FillPing(connection, ping);
}

// The server and the coordinator can disagree only if another process has misled one of them.
void EpochService::FailUnlessOk(const absl::Status& status) {
  if (!status.ok()) node_.Fail(absl::InternalError(status.message()));
}

void EpochService::DeliverToCoordinator() {
  to_coordinator_.Deliver([this](const wire::Control& message) {
    if (!node_.outcome())
      FailUnlessOk(coordinator_->OnServerMessage(epoch_.coordinator(), message));
  });
}

void EpochService::OnSaveRequest(bool and_stop) {
  if (and_stop && dials_coordinator_ && !has_met_coordinator_) {
    return node_.Fail(absl::CancelledError("the job was told to stop before it had taken a step"));
  }
  server().saves().AskForSave(and_stop);
}

void EpochService::OnTick() {
  // The coordinator may not have agreed to this epoch yet when it was called.
  if (!is_first() && !has_met_coordinator_ && line_ == 0) Begin();
  if (coordinator_) coordinator_->OnTick();
  if (!server().is_suspended()) watchdog_.Tick(IsDismissed());
}

bool EpochService::HasSavedLast() const {
  if (coordinator_) return coordinator_->has_saved_last();
  // The coordinator says Bye when it has.
  return !server().saves().is_enabled() || pservers_.empty();
}

void EpochService::Advance() {
  server().Advance();
  while (coordinator_ && !node_.outcome()) {
    DeliverToCoordinator();
    if (!node_.outcome()) coordinator_->Advance();
    if (to_server_.empty()) break;
    to_server_.Deliver([this](const wire::Control& message) {
      if (!node_.outcome()) FailUnlessOk(OnCoordinatorMessage(message));
    });
    if (!node_.outcome()) server().Advance();
  }
  EndJobIfOver();
}

void EpochService::EndJobIfOver() {
  const bool have_all_left = is_resilient_ ? coordinator_ && coordinator_->are_all_leaving()
                                           : server().trainers().all_have_left();
  if (!server().is_serving() || !have_all_left || !HasSavedLast()) return;
  absl::Status outcome = coordinator_ ? coordinator_->save_failure() : absl::OkStatus();
  outcome.Update(server().trainers().unfinished());
  outcome.ok() ? node_.Succeed() : node_.Fail(outcome);
}

}  // namespace blockmap::pserver

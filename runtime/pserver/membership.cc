#include "runtime/pserver/membership.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/epoch.h"
#include "plan/map_json.h"
#include "runtime/connection/epochs.h"
#include "runtime/job/dismissal.h"
#include "runtime/pserver/admission.h"
#include "runtime/wire/text.h"

namespace blockmap::pserver {
namespace {

absl::Status RankIsTaken(int rank) {
  return BadInput("the job has a trainer ", rank,
                  " already; give each process an index of its own");
}

absl::Status FencedOff(int rank) {
  return BadInput("another process has taken the place of this trainer ", rank);
}

void Greet(Connection& connection, const wire::Hello& hello) {
  const ProcessId sender = wire::Decode(hello.sender());
  connection.Identify(sender, sender.Name());
  connection.set_state(Connection::State::kGuest);
  connection.max_message_bytes = wire::kMaxMemberMessageBytes;
}

}  // namespace

Membership::Membership(Context& context, std::unique_ptr<Share> share, Staging& staging,
                       Leftovers& leftovers, PserverLog& log, Trace& trace)
    : context_(context),
      node_(context.node),
      staging_(staging),
      leftovers_(leftovers),
      log_(log),
      trace_(trace),
      share_(std::move(share)) {
  if (share_ == nullptr) return;
  AddServer(*share_, /*is_filled=*/false);
  records_ = std::make_shared<coordinator::Records>(share_->map);
  service_ = std::make_unique<EpochService>(context, *share_, connection::FirstEpochOf(share_->map),
                                            *records_);
  accepted_ = wire::kFirstEpoch;
}

void Membership::AddServer(Share& share, bool is_filled) {
  const PserverSettings& settings = context_.settings;
  const server::ServerSettings own = {
      .index = settings.index,
      .staleness = settings.staleness,
      .slice_elements = settings.slice_elements,
      .has_init_file = settings.has_init_file,
      .awaits_start = !is_filled && AwaitsStart(*context_.charter, share),
      .is_resilient = IsResilient(*context_.charter, share.map),
      .is_filled = is_filled,
      .profile = share.profile ? &*share.profile : nullptr,
      .files = share.files.get(),
      .background = settings.background};
  share.server = std::make_unique<server::Server>(own, node_, *share.shard, log_, trace_);
}

bool Membership::can_regroup() const {
  if (!service_ || broken_at_ || staging_.expects_epoch()) return true;
  return IsResilient(*context_.charter, share_->map) && service_->has_started() &&
         service_->server().is_serving() && service_->server().trainers().all_have_joined();
}

std::string Membership::StatusLine() const {
  if (service_ && !broken_at_) return service_->StatusLine();
  if (share_ == nullptr) return staging_.is_busy() ? "joining: copying blocks" : "waiting to join";
  std::vector<int> absent;
  for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
    if (ranks_[rank].holder.connection == nullptr) absent.push_back(rank);
  }
  return absl::StrCat("between epochs: waiting ", wire::SecondsText(node_.now() - *broken_at_),
                      " for ", absent.empty() ? "the other pservers" : wire::TrainerNames(absent));
}

absl::Status Membership::AdmitAtOnce(Connection& connection, const wire::Hello& hello) {
  const int rank = hello.sender().index();
  if (!service_->is_first()) return RankIsTaken(rank);
  if (hello.broken_epoch() > 0) {
    // It has lost a pserver before this one was ready to go on without it.
    if (IsResilient(*context_.charter, share_->map)) {
      node_.Fail(RestartIsNeeded("a process was lost before all trainers had joined"));
    }
    return BadInput("it has left an epoch that this pserver is still in");
  }
  RETURN_IF_ERROR(service_->AdmitTrainer(connection, hello));
  Greet(connection, hello);
  if (share_->map.mode == Mode::kSync) ranks_[rank].holder = {&connection, hello};
  SendWelcome(context_, *share_, service_->epoch(), hello, connection);
  return absl::OkStatus();
}

absl::Status Membership::OnTrainerHello(Connection& connection, const wire::Hello& hello) {
  if (!context_.charter) {
    Greet(connection, hello);
    SendStanding(connection);
    return absl::OkStatus();
  }
  RETURN_IF_ERROR(CheckHello(context_, hello));
  const int rank = hello.sender().index();
  ranks_.resize(context_.charter->trainers);
  Rank& known = ranks_[rank];
  const bool has_trained = hello.epoch() > 0;
  if (has_trained && hello.epoch() < known.epoch && hello.process() != known.process) {
    return FencedOff(rank);
  }
  // This process was started again in the place of one that the job has lost.
  if (has_trained && service_ && service_->is_first() && !has_any_trainer_joined_ &&
      share_->map.replicas > 1) {
    Resign();
  }
  if (!can_regroup()) return AdmitAtOnce(connection, hello);
  Greet(connection, hello);
  Caller caller = {&connection, hello, node_.now()};
  const Caller& holder = known.holder;
  const bool takes_over =
      holder.connection != nullptr &&
      (holder.hello.process() == hello.process() || holder.connection->is_faltering());
  if (service_ && hello.broken_epoch() >= accepted_) {
    Break();
  } else if (takes_over) {
    node_.Drop(*holder.connection);
  }
  if (holder.connection != nullptr && !holder.join && !has_trained && holder.hello.epoch() > 0) {
    // Whoever has started a new process has given the old one up.
    holder.connection->set_state(Connection::State::kGuest);
    node_.Reject(*holder.connection, FencedOff(rank));
  }
  if (holder.connection == nullptr) {
    Seat(std::move(caller));
  } else {
    if (known.next.connection != nullptr) node_.Drop(*known.next.connection);
    known.next = std::move(caller);
  }
  return absl::OkStatus();
}

void Membership::Seat(Caller caller) {
  Connection& connection = *caller.connection;
  Caller& holder = ranks_[connection.peer()->index].holder = std::move(caller);
  // If it gives the job up, so does this pserver.
  if (holder.hello.epoch() > 0 && share_ != nullptr) {
    connection.set_state(Connection::State::kMember);
  }
  if (!service_) return SendStanding(connection);
  SendWelcome(context_, service_->share(), service_->epoch(), holder.hello, connection);
}

void Membership::SendStanding(Connection& connection) const {
  const wire::Message message;
  wire::Standing& standing = *message->mutable_standing();
  standing.set_accepted(accepted_);
  standing.set_replaces_trainers(context_.charter && context_.charter->replaces_trainers);
  if (started_.number() > 0) {
    *standing.mutable_started() = started_;
    standing.set_layout(share_->map.fingerprint);
    share_->server->Describe(standing);
  }
  if (const Share* const staged = staging_.filled()) {
    standing.set_staged(staged->map.fingerprint);
    standing.set_staged_in(staging_.epoch());
  }
  if (target_) *standing.mutable_target() = *target_;
  connection.Send(*message);
}

Membership::Caller* Membership::FindHolder(const Connection& connection) {
  const ProcessId peer = *connection.peer();
  if (peer.role != ProcessId::Role::kTrainer || peer.index < 0 || peer.index >= std::ssize(ranks_))
    return nullptr;
  Caller& holder = ranks_[peer.index].holder;
  return holder.connection == &connection ? &holder : nullptr;
}

std::optional<absl::Status> Membership::OnControl(Connection& connection,
                                                  const wire::Control& message) {
  const bool is_trainer = connection.peer()->role == ProcessId::Role::kTrainer;
  const bool is_member = connection.state() == Connection::State::kMember;
  // The first Bye is the coordinator's, once all trainers are leaving and the last save is done.
  if (message.has_bye() && is_member && share_ && IsResilient(*context_.charter, share_->map) &&
      (broken_at_ || service_->server().trainers().finished() > 0 || !is_trainer)) {
    node_.Succeed();
    return absl::OkStatus();
  }
  if (!is_trainer) return std::nullopt;
  Caller* const holder = FindHolder(connection);
  if (message.has_in_force() && !(holder != nullptr && holder->join)) {
    OnLeftOut(connection, message.in_force());
    return absl::OkStatus();
  }
  if (service_ && share_ && share_->map.mode == Mode::kAsync) {
    if (!message.has_join() || is_member) return std::nullopt;
    Caller passing = {&connection};
    return OnJoin(passing, message);
  }
  if (holder != nullptr && holder->join) return std::nullopt;
  if (holder != nullptr && service_ && message.has_join()) return OnJoin(*holder, message);
  if (holder != nullptr && message.has_propose()) return OnProposal(connection, message);
  if (holder != nullptr && !broken_at_ && service_) return std::nullopt;
  return message.has_ping() || message.has_bye() ? absl::OkStatus() : wire::Unexpected(message);
}

absl::Status Membership::OnJoin(Caller& caller, const wire::Control& message) {
  Connection& connection = *caller.connection;
  connection.set_state(Connection::State::kMember);
  caller.join = message.join();
  Rank& known = ranks_[connection.peer()->index];
  known.process = caller.hello.process();
  known.epoch = accepted_;
  if (!std::exchange(has_any_trainer_joined_, true) && context_.settings.watches_dismissal) {
    WatchDismissal();
  }
  caller.is_served = service_->is_first();
  if (caller.is_served) {
    service_->ServeTrainer(connection, *caller.join);
  } else {
    ++unserved_;
  }
  service_->OnTrainerJoined(connection);
  return absl::OkStatus();
}

absl::Status Membership::OnProposal(Connection& connection, const wire::Control& message) {
  const wire::Epoch& epoch = message.propose();
  const int index = context_.settings.index;
  if (connection.peer()->index != 0 ||
      !connection::IsWellFormed(epoch, context_.charter->trainers) ||
      index >= epoch.is_present_size() || !epoch.is_present(index)) {
    return wire::Unexpected(message);
  }
  Share* share = staging_.filled();
  if (share == nullptr || share->map.fingerprint != epoch.layout()) share = share_.get();
  // Things have changed since it was told where this pserver stands, so it must ask again.
  if (service_ || epoch.number() <= accepted_ || share == nullptr ||
      share->map.fingerprint != epoch.layout()) {
    node_.Drop(connection);
    return absl::OkStatus();
  }
  if (std::ssize(share->map.pservers) != epoch.is_present_size()) return wire::Unexpected(message);
  if (const Block* const lost = FindLostBlock(share->map, connection::RosterOf(epoch).is_present)) {
    node_.Fail(
        Blaming(ProcessId::Pserver(lost->pserver),
                RestartIsNeeded(absl::StrCat(wire::Printable(epoch.reason()),
                                             ", and no other pserver has ", Quote(lost->name)))));
    return absl::OkStatus();
  }
  accepted_ = epoch.number();
  if (!broken_at_) broken_at_ = node_.now();
  if (share->server == nullptr) AddServer(*share, /*is_filled=*/true);
  if (records_ == nullptr) records_ = std::make_shared<coordinator::Records>(share->map);
  context_.settings.offer_memory(share->shard->arena_memory().descriptor());
  service_ = std::make_unique<EpochService>(context_, *share, epoch, *records_);
  service_->Begin();
  for (const Rank& rank : ranks_) {
    if (rank.holder.connection == nullptr) continue;
    SendWelcome(context_, *share, epoch, rank.holder.hello, *rank.holder.connection);
  }
  return absl::OkStatus();
}

void Membership::OnLeftOut(Connection& connection, const wire::Epoch& epoch) {
  node_.Drop(connection);
  const bool is_news = epoch.number() >= accepted_ && epoch.number() > staging_.epoch();
  if (!is_news || is_in_force() || (share_ == nullptr && staging_.filled() == nullptr)) return;
  if (context_.settings.index >= epoch.is_present_size()) {
    return Exit(absl::StrCat("the job goes on with ", Counted(epoch.is_present_size(), "pserver"),
                             ", so this one is not needed"));
  }
  if (!epoch.is_present(context_.settings.index)) Resign();
}

void Membership::Exit(const std::string& reason) {
  node_.reporter().Info(reason);
  has_exited_ = true;
  Break();
  node_.Withdraw();
}

void Membership::OnGone(Connection& connection) {
  Caller* const holder = FindHolder(connection);
  const bool was_in_epoch = holder != nullptr ? holder->join.has_value()
                                              : service_ && service_->IsJoinedPserver(connection);
  const bool has_left = holder != nullptr && holder->is_served &&
                        service_->server().trainers()[connection.peer()->index].phase ==
                            server::TrainerSlot::Phase::kLeft;
  if (was_in_epoch && !has_left && !node_.outcome() && can_regroup()) return Break();
  if (service_) service_->OnGone(connection);
  if (holder != nullptr) *holder = {};
  for (Rank& rank : ranks_) {
    if (rank.next.connection == &connection) rank.next = {};
  }
}

void Membership::Break(std::optional<wire::Epoch> target) {
  if (!service_) return;
  NoteStart();
  if (target) target_ = std::move(target);
  if (!broken_at_) broken_at_ = node_.now();
  unserved_ = 0;
  std::shared_ptr<EpochService> ended = std::move(service_);
  ended->End();
  leftovers_.Add(std::move(ended));
  leftovers_.Add(records_);
  staging_.OnBreak();
  for (Rank& rank : ranks_) {
    const Caller holder = std::exchange(rank.holder, {});
    if (holder.connection != nullptr) node_.Drop(*holder.connection);
  }
}

void Membership::Resign() {
  Break();
  if (share_ != nullptr) {
    node_.reporter().Notice("the job has gone on without this pserver, which waits to be filled");
    // The offer to callers would keep the old blocks in memory.
    const absl::StatusOr<Mapping> nothing = Mapping::Shareable(0);
    if (nothing.ok() && share_->shard->arena_memory().descriptor() >= 0) {
      context_.settings.offer_memory(nothing->descriptor());
    }
    leftovers_.Add(std::move(share_));
  }
  staging_.Discard();
  for (Rank& rank : ranks_) {
    for (const Caller& caller : {rank.holder, rank.next}) {
      if (caller.connection != nullptr) node_.Drop(*caller.connection);
    }
    rank = {};
  }
  records_.reset();
  accepted_ = 0;
  started_.Clear();
  target_.reset();
  broken_at_.reset();
  idle_since_ = node_.now();
}

// Only now is it certain which share the job goes on with.
void Membership::NoteStart() {
  if (!service_->has_started() || started_.number() == accepted_) return;
  started_ = service_->epoch();
  if (service_->is_first()) return;
  target_.reset();
  if (&service_->share() != share_.get()) {
    if (share_ != nullptr) leftovers_.Add(std::move(share_));
    share_ = staging_.TakeFilled();
  }
  staging_.Discard();
  share_->map.pservers.assign(started_.endpoints().begin(), started_.endpoints().end());
  connection::ReportEpoch(started_, share_->map, node_.reporter());
  if (service_->coordinator() == nullptr) return records_.reset();
  std::vector<int> absent;
  for (int pserver = 0; pserver < started_.is_present_size(); ++pserver) {
    if (!started_.is_present(pserver)) absent.push_back(pserver);
  }
  node_.reporter().Notice(absl::StrCat(wire::Printable(started_.reason()), "; epoch ",
                                       started_.number(), " goes on after step ", started_.step()));
  node_.reporter().NewEpoch(started_.number(), BlockMapJson(share_->map), absent);
}

void Membership::ServeTrainers() {
  if (unserved_ == 0 || service_->server().is_suspended()) return;
  unserved_ = 0;
  for (Rank& rank : ranks_) {
    Caller& caller = rank.holder;
    if (!caller.join || std::exchange(caller.is_served, true)) continue;
    if (const absl::Status status = service_->AdmitTrainer(*caller.connection, caller.hello);
        !status.ok()) {
      return node_.Reject(*caller.connection, status);
    }
    service_->ServeTrainer(*caller.connection, *caller.join);
  }
  if (std::ranges::all_of(ranks_, [](const Rank& rank) { return rank.holder.is_served; })) {
    broken_at_.reset();
  }
  service_->Advance();
}

void Membership::Advance() {
  if (!service_) {
    if (share_ != nullptr) share_->server->Advance();
    return;
  }
  service_->Advance();
  if (node_.outcome()) return;
  NoteStart();
  ServeTrainers();
}

void Membership::OnTick() {
  const JobOptions& options = node_.options();
  for (int index = 0; index < std::ssize(ranks_); ++index) {
    Rank& rank = ranks_[index];
    if (rank.next.connection == nullptr) continue;
    if (rank.holder.connection != nullptr && rank.holder.connection->is_faltering()) {
      node_.Drop(*rank.holder.connection);
    }
    const wire::Hello& hello = rank.next.hello;
    if (hello.epoch() > 0 && hello.epoch() < rank.epoch && hello.process() != rank.process) {
      node_.Reject(*rank.next.connection, FencedOff(index));
    } else if (rank.holder.connection == nullptr) {
      Seat(std::exchange(rank.next, {}));
    } else if (node_.now() - rank.next.since >= options.failure_timeout) {
      node_.Reject(*rank.next.connection, RankIsTaken(index));
    }
  }
  if (service_) service_->OnTick();
  if (node_.outcome() || (service_ && !broken_at_)) return;
  if (staging_.is_busy()) idle_since_ = node_.now();
  if (IsDismissed()) {
    if (share_ == nullptr || share_->server->trainers().all_have_finished()) {
      return Exit("no trainer is left");
    }
    return node_.Fail(absl::UnavailableError("the trainers have ended without finishing the job"));
  }
  if (share_ == nullptr && !service_) {
    if (node_.now() - idle_since_ >= options.connect_timeout) {
      Exit("no job has taken this pserver within " + wire::SecondsText(options.connect_timeout));
    }
    return;
  }
  const Duration patience =
      connection::PatienceBetweenEpochs(options, context_.charter->replaces_trainers);
  if (node_.now() - *broken_at_ < patience) return;
  node_.Fail(RestartIsNeeded(absl::StrCat("the job did not come together again within ",
                                          wire::SecondsText(patience), "; pserver ",
                                          context_.settings.index, " was ", StatusLine())));
}

}  // namespace blockmap::pserver

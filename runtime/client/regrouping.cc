#include "runtime/client/regrouping.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"
#include "runtime/client/next_epoch.h"
#include "runtime/connection/epochs.h"
#include "runtime/wire/text.h"

namespace blockmap::client {
namespace {

bool IsWellFormed(const wire::Standing& standing, int trainers) {
  const auto is_rank = [&](int rank) { return rank >= 0 && rank < trainers; };
  return (!standing.has_started() || connection::IsWellFormed(standing.started(), trainers)) &&
         (!standing.has_target() || connection::IsWellFormed(standing.target(), trainers)) &&
         (!standing.takes_steps() || standing.trainer_steps_size() == trainers) &&
         std::ranges::all_of(standing.prepared_ranks(), is_rank);
}

}  // namespace

absl::Status Regrouping::OnStanding(int pserver, const wire::Control& message) {
  Call& call = calls_[pserver];
  if (call.standing || call.welcome || !IsWellFormed(message.standing(), trainers_)) {
    return wire::Unexpected(message);
  }
  call.standing = message.standing();
  replaces_trainers_ |= call.standing->replaces_trainers();
  broken_ = std::max(broken_, call.standing->accepted());
  if (!broken_at_) broken_at_ = node_.now();
  return absl::OkStatus();
}

absl::Status Regrouping::OnWelcome(int pserver, const wire::Control& message) {
  const wire::Epoch& epoch = message.welcome().epoch();
  if (calls_[pserver].welcome || !connection::IsWellFormed(epoch, trainers_)) {
    return wire::Unexpected(message);
  }
  calls_[pserver].welcome = message.welcome();
  // A pserver asks for five pings in its failure timeout, and its patience goes by that timeout.
  const std::chrono::milliseconds period(message.welcome().ping_milliseconds());
  if (period.count() > 0 && period < node_.ping_period()) pservers_timeout_ = 5 * period;
  replaces_trainers_ |= message.welcome().replaces_trainers();
  if (epoch.number() <= broken_) return absl::OkStatus();
  if (!forming_ || epoch.number() > forming_->number()) {
    Follow(epoch);
  } else if (epoch.number() > wire::kFirstEpoch &&
             epoch.SerializeAsString() != forming_->SerializeAsString()) {
    Break("two processes have proposed the same epoch");
  }
  return absl::OkStatus();
}

void Regrouping::Follow(const wire::Epoch& epoch) {
  forming_ = epoch;
  broken_ = epoch.number() - 1;
  // Each process has its own list of the first epoch's endpoints, perhaps with other names.
  if (epoch.number() == wire::kFirstEpoch) return;
  if (!broken_at_) broken_at_ = node_.now();
  for (int pserver = 0; pserver < forming_->endpoints_size(); ++pserver) {
    if (forming_->is_present(pserver)) calls_.Aim(pserver, forming_->endpoints(pserver));
  }
}

void Regrouping::Break(const std::string& why) {
  if (!broken_at_) broken_at_ = node_.now();
  if (cause_.empty()) cause_ = why;
  if (forming_) broken_ = std::max(broken_, forming_->number());
  forming_.reset();
  for (int pserver = 0; pserver < calls_.size(); ++pserver) {
    Call& call = calls_[pserver];
    if (call.endpoint.empty()) continue;
    if (call.connection != nullptr) {
      call.is_suspect = call.connection->heartbeat().has_missed_two_pings();
    }
    call.since = node_.now();
    call.is_port_closed = false;
    calls_.Redial(pserver);
  }
}

// A suspect has had its time to answer before the epoch ended.
bool Regrouping::IsGivenUp(const Call& call) const {
  const Duration timeout = pservers_timeout_.value_or(node_.options().failure_timeout);
  return call.is_port_closed ||
         node_.now() - call.since >= (call.is_suspect ? timeout / 10 : timeout * 4 / 5);
}

bool Regrouping::HasFailed(const wire::Epoch& epoch) const {
  if (epoch.number() <= broken_) return true;
  for (int pserver = 0; rank_ == 0 && broken_at_ && pserver < epoch.is_present_size(); ++pserver) {
    const Call& call = calls_[pserver];
    if (!epoch.is_present(pserver) || call.welcome) continue;
    if (call.standing ? !call.has_proposal : IsGivenUp(call)) return true;
  }
  return false;
}

void Regrouping::Advance() {
  if (forming_ && HasFailed(*forming_)) return Break("a pserver has left the epoch");
  for (int pserver = 0; pserver < calls_.size(); ++pserver) {
    Call& call = calls_[pserver];
    if (!call.welcome || call.welcome->epoch().number() > broken_) continue;
    call.since = node_.now();
    calls_.Redial(pserver);
  }
  if (rank_ == 0 && broken_at_ && !forming_) Propose();
}

void Regrouping::Propose() {
  const wire::Epoch last = LastInForce(calls_.all(), in_force_);
  if (last.number() == 0) return;
  const std::vector<std::string> endpoints = EndpointsToAsk(calls_.all(), last);
  bool is_complete = true;
  for (int pserver = 0; pserver < std::ssize(endpoints); ++pserver) {
    if (endpoints[pserver].empty()) continue;
    calls_.Aim(pserver, endpoints[pserver]);
    is_complete &= calls_[pserver].standing || IsGivenUp(calls_[pserver]);
  }
  if (!is_complete) return;
  std::optional<wire::Epoch> next =
      ChooseNextEpoch(calls_.all(), last, std::max(broken_, last.number()) + 1);
  if (!next) {
    return node_.Fail(RestartIsNeeded(
        absl::StrCat("no pserver of the job is left", cause_.empty() ? "" : ": ", cause_)));
  }
  // There are none if no pserver with blocks is left of the first epoch. They then refuse it.
  next->mutable_trainer_steps()->Resize(trainers_, 0);
  Follow(*next);
  const wire::Message message;
  *message->mutable_propose() = *next;
  for (int pserver = 0; pserver < next->is_present_size(); ++pserver) {
    if (!next->is_present(pserver)) continue;
    Call& call = calls_[pserver];
    call.has_proposal = true;
    call.is_suspect = call.is_port_closed = false;
    call.since = node_.now();
    call.connection->Send(*message);
  }
}

void Regrouping::OnInForce(const wire::Epoch& epoch) {
  in_force_ = epoch;
  broken_at_.reset();
  cause_.clear();
}

void Regrouping::CheckPatience() {
  const Duration patience = connection::PatienceBetweenEpochs(node_.options(), replaces_trainers_);
  if (!broken_at_ || node_.now() - *broken_at_ < patience) return;
  node_.Fail(RestartIsNeeded(absl::StrCat("the job did not come together again within ",
                                          wire::SecondsText(patience),
                                          cause_.empty() ? "" : ", after ", cause_)));
}

}  // namespace blockmap::client

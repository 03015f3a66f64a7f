#include "runtime/client/joining.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "runtime/memory/mapping.h"
#include "runtime/wire/text.h"

namespace blockmap::client {
namespace {

// A Welcome names every scalar, of which each parameter may have some, and may have a block map.
constexpr int64_t kMaxWelcomeBytes = int64_t{256} << 20;

}  // namespace

Joining::Joining(const BlockMap& map, int rank, Terms terms, connection::Node& node)
    : map_(map),
      first_layout_(map.fingerprint),
      rank_(rank),
      terms_(std::move(terms)),
      node_(node),
      calls_(node),
      regrouping_(rank, map.trainers, node, calls_) {}

void Joining::DialAll(std::span<const std::string> current) {
  for (int pserver = 0; pserver < std::max(std::ssize(current), std::ssize(map_.pservers));
       ++pserver) {
    calls_.Aim(pserver, pserver < std::ssize(current) ? current[pserver] : map_.pservers[pserver]);
  }
}

void Joining::OnOpened(Connection& pserver) {
  const int index = pserver.peer()->index;
  Call& call = calls_[index];
  pserver.Identify(pserver.peer(), absl::StrCat("pserver ", index, " at ", call.endpoint));
  pserver.set_state(Connection::State::kMember);
  pserver.max_message_bytes = kMaxWelcomeBytes;
  call.connection = &pserver;
  call.is_port_closed = false;
  wire::Hello hello;
  hello.set_fingerprint(first_layout_);
  hello.set_layout(map_.fingerprint);
  hello.set_epoch(regrouping_.in_force().number());
  hello.set_broken_epoch(regrouping_.broken());
  wire::Encode(ProcessId::Trainer(rank_), *hello.mutable_sender());
  hello.set_trainers(map_.trainers);
  hello.set_start(terms_.start);
  hello.set_batches(terms_.batches);
  node_.SendHello(pserver, std::move(hello));
}

void Joining::OnNobodyListens(int line) {
  // At a job's start it only means that the pserver is not up yet.
  const std::optional<int> pserver = calls_.FindLine(line);
  if (pserver && is_between_epochs()) calls_[*pserver].is_port_closed = true;
}

absl::Status Joining::OnStanding(Connection& pserver, const wire::Control& message) {
  // The next epoch may be long in coming, and the pserver must hear from this trainer meanwhile.
  pserver.heartbeat().PingEvery(first_welcome_ ? first_welcome_->ping_milliseconds()
                                               : node_.ping_period().count());
  return regrouping_.OnStanding(pserver.peer()->index, message);
}

absl::Status Joining::CheckAgreesWithOthers(const Connection& pserver,
                                            const wire::Welcome& welcome) {
  if (!first_welcome_) first_welcome_ = welcome;
  if (welcome.start() != first_welcome_->start()) {
    return BadInput(pserver.name(), " has ", wire::Printable(welcome.start()),
                    ", but another pserver ", wire::Printable(first_welcome_->start()),
                    "; give every pserver the same");
  }
  const char* flag = nullptr;
  if (welcome.replaces_trainers() != first_welcome_->replaces_trainers())
    flag = "--replace-trainers";
  if (welcome.keeps_checkpoints() != first_welcome_->keeps_checkpoints()) flag = "--checkpoints";
  if (flag == nullptr) return absl::OkStatus();
  return BadInput("only one of ", pserver.name(), " and another pserver has ", flag,
                  "; give it to every pserver");
}

absl::Status Joining::OnWelcome(Connection& pserver, const wire::Control& message) {
  const wire::Welcome& welcome = message.welcome();
  const int index = pserver.peer()->index;
  if (const absl::Status mismatch = CheckAgreesWithOthers(pserver, welcome); !mismatch.ok()) {
    node_.Fail(mismatch);
    return absl::OkStatus();
  }
  is_resilient_ = welcome.replaces_trainers() || map_.replicas > 1;
  pserver.heartbeat().PingEvery(welcome.ping_milliseconds());
  pserver.max_message_bytes = wire::kMaxMemberMessageBytes;
  if (welcome.epoch().number() == wire::kFirstEpoch &&
      welcome.epoch().endpoints_size() != std::ssize(map_.pservers)) {
    return wire::Unexpected(message);
  }
  // It has taken up other blocks since this call began, so another call gets their memory.
  if (pserver.peer_memory() >= 0 && IdentityOfMemory(pserver.peer_memory()) != welcome.memory()) {
    calls_.Redial(index);
    return absl::OkStatus();
  }
  return regrouping_.OnWelcome(index, message);
}

void Joining::Break(const std::string& why) {
  has_joined_ = false;
  regrouping_.Break(why);
}

bool Joining::Awaits(int pserver) const {
  if (pserver >= calls_.size()) return false;
  const std::optional<wire::Epoch>& epoch = regrouping_.forming();
  if (epoch && (pserver >= epoch->is_present_size() || !epoch->is_present(pserver))) return false;
  return has_joined_ ? !calls_[pserver].has_sent_done : !calls_[pserver].welcome;
}

bool Joining::Advance() {
  if (has_joined_) return false;
  regrouping_.Advance();
  // A link of the last epoch may still be writing a payload to where the next will.
  if (!regrouping_.forming() || node_.outcome() || node_.has_ending_links()) return false;
  for (int pserver = 0; pserver < epoch().is_present_size(); ++pserver) {
    if (Awaits(pserver)) return false;
  }
  return has_joined_ = true;
}

void Joining::Tick() {
  if (!has_joined_ && can_regroup()) calls_.RedialLost();
  regrouping_.CheckPatience();
}

void Joining::LearnFacts() {
  if (regrouping_.in_force().number() == 0) {
    const wire::Welcome& first = *calls_[epoch().coordinator()].welcome;
    facts_.flags = {first.seed(), first.saves_by_default(), first.is_continued(),
                    first.replaces_trainers()};
    facts_.keeps_checkpoints = first.keeps_checkpoints();
    facts_.is_resilient = is_resilient_;
  }
  facts_.scalars.clear();
  for (int pserver = 0; pserver < epoch().is_present_size(); ++pserver) {
    if (!epoch().is_present(pserver)) continue;
    const wire::Welcome& welcome = *calls_[pserver].welcome;
    facts_.rate_is_settable &= welcome.rate_is_settable();
    for (int scalar = 0; scalar < welcome.scalars_size(); ++scalar) {
      facts_.scalars[welcome.scalars(scalar)].push_back({pserver, scalar});
    }
  }
}

void Joining::OnInForce(const wire::Epoch& epoch) {
  regrouping_.OnInForce(epoch);
  const wire::Message message;
  *message->mutable_in_force() = epoch;
  for (int pserver = 0; pserver < calls_.size(); ++pserver) {
    if (pserver < epoch.is_present_size() && epoch.is_present(pserver)) continue;
    // That pserver then hangs up.
    if (rank_ == 0 && calls_[pserver].standing) {
      calls_[pserver].connection->Send(*message);
    } else {
      calls_.HangUp(pserver);
    }
    calls_[pserver].endpoint.clear();
  }
}

}  // namespace blockmap::client

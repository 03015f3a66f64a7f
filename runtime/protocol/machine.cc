#include "runtime/protocol/machine.h"

#include <algorithm>
#include <cstring>
#include <random>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "base/status.h"
#include "base/text.h"
#include "proto/wire.pb.h"

namespace blockmap::protocol {
namespace {

using std::chrono::milliseconds;
using Standing = Peer::Standing;

constexpr size_t kMaxTextBytes = 4096;

bool IsLast(Kind kind) {
  return kind == Kind::kRefuse || kind == Kind::kAbort || kind == Kind::kBye ||
         kind == Kind::kStatus;
}

}  // namespace

int64_t RandomToken() {
  std::random_device random;
  return std::uniform_int_distribution<int64_t>(1)(random);
}

std::string SecondsText(Duration duration) {
  const double seconds = std::chrono::duration<double>(duration).count();
  return seconds < 10 ? absl::StrFormat("%.2g s", seconds) : absl::StrFormat("%.0f s", seconds);
}

std::string TextOf(Bytes payload) {
  std::string text(reinterpret_cast<const char*>(payload.data()), payload.size());
  std::ranges::replace_if(text, absl::ascii_iscntrl, ' ');
  return IsUtf8(text) ? text : absl::CHexEscape(text);
}

std::string PserverName(const BlockMap& map, int index) {
  return absl::StrCat("pserver ", index, " at ", map.pservers[index]);
}

Machine::Machine(const JobOptions& options, Terms terms, Logger log)
    : options_(options),
      terms_(std::move(terms)),
      log_(std::move(log)),
      incarnation_(RandomToken()) {}

int64_t Machine::wanted_ping_milliseconds() const {
  // A ping also says whom a pserver waits for, which must be known before a step times out.
  const milliseconds shortest =
      std::min(options_.failure_timeout, options_.step_timeout.value_or(milliseconds::max()));
  return std::max<int64_t>(shortest.count() / 5, 1);
}

Duration Machine::tick_period() const {
  return std::clamp<Duration>(Duration(milliseconds(wanted_ping_milliseconds())) / 4,
                              milliseconds(1), milliseconds(50));
}

Duration Machine::report_period() const {
  return std::min<Duration>(Duration(options_.failure_timeout) * 3 / 2, std::chrono::seconds(30));
}

void Machine::PingEvery(Peer& peer, int64_t wished_milliseconds) const {
  peer.ping_every =
      milliseconds(std::clamp<int64_t>(wished_milliseconds, 1, wanted_ping_milliseconds()));
}

void Machine::Advance(Duration now) {
  now_ = now;
  if (now - last_tick_ < tick_period()) return;
  // After a long gap it is this process that was stopped or starved, and peers are not to blame.
  const Duration elapsed =
      std::min<Duration>(now - last_tick_, Duration(options_.failure_timeout) / 5);
  last_tick_ = now;
  const bool had_outcome = outcome_.has_value();
  for (const std::unique_ptr<Peer>& peer : peers_) {
    Tick(*peer, elapsed);
    // Peers that are only now told of a failure have used up none of their time to hear it.
    if (outcome_.has_value() != had_outcome) break;
  }
  if (!outcome_) OnTick();
}

void Machine::Tick(Peer& peer, Duration elapsed) {
  if (peer.standing == Standing::kCut) return;
  if (peer.standing == Standing::kStranger || peer.standing == Standing::kParting) {
    if ((peer.patience -= elapsed) <= Duration::zero()) Cut(peer);
    return;
  }
  // The rest of the timeout is for telling the others, and exiting.
  if ((peer.silence += elapsed) >= Duration(options_.failure_timeout) * 4 / 5) {
    if (peer.stand_in != nullptr && !peer.is_doubted) {
      return GiveUpOn(peer, absl::StrCat(peer.name, " is gone: its connection was closed, and was ",
                                         "not made again"));
    }
    return GiveUpOn(peer,
                    absl::StrCat(peer.name, " has been silent for ", SecondsText(peer.silence),
                                 ": it is stopped, dead or cut off"));
  }
  if (CanRejoin(peer)) TryToReach(peer);
  if (peer.ping_every > Duration::zero() && (peer.since_ping += elapsed) >= peer.ping_every) {
    peer.since_ping = {};
    To(peer).Add({Kind::kPing, IsSaving() ? kSaving : kNotSaving}, BytesOf(News(peer)));
  }
}

void Machine::GiveUpOn(Peer& peer, const std::string& why) {
  const bool was_member = peer.standing == Standing::kMember;
  const bool goes_on = was_member && CanLose(peer);
  Cut(peer);
  if (goes_on) return log_(absl::StrCat("warning: ", why, "; the job goes on without it"));
  if (was_member) Fail(absl::UnavailableError(why));
}

bool Machine::IsFaltering(const Peer& peer) const {
  return peer.stand_in != nullptr || peer.silence >= Duration(options_.failure_timeout) * 2 / 5;
}

void Machine::DialStalled(const std::string& hint) {
  if (dial_hint_.empty()) log_("warning: " + hint);
  dial_hint_ = "; " + hint;
}

void Machine::Opened(Link& link, std::optional<int> dialed) {
  Peer& peer = *peers_.emplace_back(new Peer{.link = &link,
                                             .name = link.address(),
                                             .is_pserver = dialed.has_value(),
                                             .index = dialed.value_or(-1),
                                             .is_dialed = dialed.has_value(),
                                             .patience = options_.failure_timeout});
  peer_of_[&link] = &peer;
  if (link.can_drop()) link.outbox.KeepSent();
  if (!outcome_) return greeted_.contains(peer.index) ? AskToRejoin(peer) : OnOpened(peer);
  Part(peer, Kind::kAbort, outcome_->ok() ? "the job is over" : outcome_->message());
}

std::span<std::byte> Machine::AwaitedPayload(const Link& link) const {
  const Peer& peer = *peer_of_.at(&link);
  if (!peer.is_heard() || peer.header_bytes < sizeof(Header)) return {};
  return peer.payload.subspan(peer.payload_bytes);
}

void Machine::Received(Link& link, Bytes bytes) {
  while (!bytes.empty()) {
    // A record may hand the link to another peer.
    Peer& peer = *peer_of_.at(&link);
    if (peer.standing == Standing::kCut) return;
    peer.silence = {};
    peer.is_doubted = false;
    size_t taken = 0;
    if (peer.header_bytes < sizeof(Header)) {
      taken = std::min(bytes.size(), sizeof(Header) - peer.header_bytes);
      std::memcpy(reinterpret_cast<std::byte*>(&peer.header) + peer.header_bytes, bytes.data(),
                  taken);
      peer.received_bytes += static_cast<int64_t>(taken);
      if ((peer.header_bytes += taken) < sizeof(Header)) return;
      Reject(peer, StartRecord(peer));
    } else {
      taken = std::min<size_t>(bytes.size(), peer.header.payload_bytes - peer.payload_bytes);
      if (peer.is_heard() && &peer.payload[peer.payload_bytes] != bytes.data()) {
        std::memcpy(&peer.payload[peer.payload_bytes], bytes.data(), taken);
      }
      peer.payload_bytes += static_cast<int64_t>(taken);
      peer.received_bytes += static_cast<int64_t>(taken);
    }
    bytes = bytes.subspan(taken);
    if (peer.payload_bytes >= peer.header.payload_bytes) {
      peer.header_bytes = 0;
      Reject(peer, EndRecord(peer));
    }
  }
}

absl::StatusOr<std::span<std::byte>> Machine::PlaceInScratch(Peer& peer, const Header& header,
                                                             int64_t most_bytes) {
  if (header.payload_bytes > most_bytes) {
    return BadInput("a record of kind ", static_cast<uint32_t>(header.kind), " has ",
                    header.payload_bytes, " bytes, and may have ", most_bytes);
  }
  const size_t words = (header.payload_bytes + 7) / 8;
  if (words > peer.scratch.size()) peer.scratch.resize(words + words / 4);
  return std::as_writable_bytes(std::span(peer.scratch)).first(header.payload_bytes);
}

absl::Status Machine::Unexpected(const Header& header) {
  return BadInput("a record of kind ", static_cast<uint32_t>(header.kind),
                  " is malformed or out of turn");
}

absl::Status Machine::StartRecord(Peer& peer) {
  peer.payload_bytes = 0;
  const Header& header = peer.header;
  if (!peer.is_heard()) return absl::OkStatus();
  if (header.payload_bytes < 0) return Unexpected(header);
  if (IsLast(header.kind) || header.kind == Kind::kPing) {
    ASSIGN_OR_RETURN(peer.payload, PlaceInScratch(peer, header, kMaxTextBytes));
  } else if (header.kind == Kind::kAck || peer.is_rejoining) {
    peer.payload = {};
  } else {
    ASSIGN_OR_RETURN(peer.payload, Place(peer, header));
  }
  return std::ssize(peer.payload) == header.payload_bytes ? absl::OkStatus() : Unexpected(header);
}

absl::Status Machine::EndRecord(Peer& peer) {
  const Header& header = peer.header;
  if (!peer.is_heard()) {
    if (IsLast(header.kind)) Cut(peer);
    return absl::OkStatus();
  }
  if (peer.is_rejoining) return OnAnswerToRejoin(peer, header);
  if (header.kind == Kind::kRejoin && peer.standing == Standing::kStranger) {
    return OnRejoin(peer, header);
  }
  if (header.kind == Kind::kAck && CanRejoin(peer)) {
    return peer.link->outbox.Acknowledge(header.offset) ? absl::OkStatus() : Unexpected(header);
  }
  // The receiver of a last record closes the link, since only it knows that the record has arrived.
  if (header.kind == Kind::kAbort) {
    OnAbort(peer, TextOf(peer.payload), header.index != 0);
  } else if (header.kind == Kind::kRefuse && peer.is_dialed) {
    Cut(peer);
    Fail(BadInput(peer.name, " refuses this process: ", TextOf(peer.payload)));
  } else {
    RETURN_IF_ERROR(OnRecord(peer, header, peer.payload));
    if (IsLast(header.kind)) Cut(peer);
  }
  if (!peer.is_heard() || peer.link->outbox.held_bytes() <= most_held_bytes_) {
    return absl::OkStatus();
  }
  return BadInput("it asks for more than the plan holds, and does not take the answers");
}

void Machine::OnAbort(Peer& peer, const std::string& why, bool was_cut_off) {
  const Standing standing = peer.standing;
  if (standing == Standing::kMember && was_cut_off && !peer.is_pserver && CanLose(peer)) {
    return GiveUpOn(peer, absl::StrCat(peer.name, " has left, since ", why));
  }
  if (standing == Standing::kGuest) log_(absl::StrCat(peer.name, " left before joining: ", why));
  Cut(peer);
  if (standing == Standing::kMember) Fail(absl::AbortedError(why));
}

void Machine::Reject(Peer& peer, const absl::Status& fault) {
  if (fault.ok()) return;
  if (peer.standing == Standing::kMember) {
    return Fail(
        absl::AbortedError(absl::StrCat(peer.name, " sent a bad message: ", fault.message())));
  }
  log_(absl::StrCat("refused ", peer.name, ": ", fault.message()));
  Part(peer, Kind::kRefuse, fault.message());
}

void Machine::Lost(Link& link, const std::string& reason) {
  Peer* const peer = peer_of_.extract(&link).mapped();
  if (CanRejoin(*peer)) return Suspend(*peer);
  if (Peer* known = peer->is_rejoining ? FindSuspended(peer->index) : nullptr) {
    known->wants_dial = true;
  }
  GiveUpOn(*peer, absl::StrCat(peer->name, " is gone: ", reason));
  std::erase(unflushed_, peer);
  std::erase_if(peers_, [&](const std::unique_ptr<Peer>& each) { return each.get() == peer; });
}

void Machine::Retire(Peer& peer, Standing standing) {
  const bool was_heard = peer.is_heard();
  peer.standing = standing;
  if (was_heard) OnGone(peer);
}

void Machine::Cut(Peer& peer) {
  if (peer.standing == Standing::kCut) return;
  Retire(peer, Standing::kCut);
  peer.link->Close();
}

Outbox& Machine::To(Peer& peer) {
  if (!std::exchange(peer.unflushed, true)) {
    unflushed_.push_back(&peer);
    Acknowledge(peer);
  }
  return peer.link->outbox;
}

void Machine::Flush() {
  for (Peer* peer : unflushed_) {
    peer->unflushed = false;
    if (peer->standing != Standing::kCut) peer->link->Flush();
  }
  unflushed_.clear();
  std::erase_if(peers_, [](const std::unique_ptr<Peer>& peer) {
    return peer->stand_in != nullptr && peer->standing == Standing::kCut;
  });
}

void Machine::SayHello(Peer& pserver, const BlockMap& map, bool from_pserver, int index) {
  proto::Hello hello;
  hello.set_fingerprint(map.fingerprint);
  hello.set_from_pserver(from_pserver);
  hello.set_index(index);
  hello.set_pserver(pserver.index);
  hello.set_trainers(map.trainers);
  hello.set_start(terms_.start);
  hello.set_batches(terms_.batches);
  hello.set_incarnation(pserver.incarnation = incarnation_);
  greeted_.insert(pserver.index);
  hello.set_ping_milliseconds(wanted_ping_milliseconds());
  To(pserver).Add({.kind = Kind::kHello, .step = kVersion}, BytesOf(hello.SerializeAsString()));
}

void Machine::Part(Peer& peer, Kind kind, absl::string_view text) {
  if (!peer.is_heard()) return;
  if (peer.stand_in != nullptr) return Cut(peer);
  if (kind == Kind::kAbort) To(peer).DropUnsent();
  const bool is_cut_off = kind == Kind::kAbort && absl::IsUnavailable(*outcome_);
  To(peer).Add({.kind = kind, .index = is_cut_off ? 1 : 0}, BytesOf(text.substr(0, kMaxTextBytes)));
  peer.patience = Duration(options_.failure_timeout) / (kind == Kind::kBye ? 1 : 10);
  Retire(peer, Standing::kParting);
}

void Machine::Fail(const absl::Status& failure) {
  if (outcome_) return;
  outcome_ = failure;
  for (const std::unique_ptr<Peer>& peer : peers_) Part(*peer, Kind::kAbort, failure.message());
}

void Machine::Succeed() {
  if (outcome_) return;
  outcome_ = absl::OkStatus();
  for (const std::unique_ptr<Peer>& peer : peers_) {
    if (peer->standing == Standing::kStranger) Cut(*peer);
    Part(*peer, Kind::kBye);
  }
}

}  // namespace blockmap::protocol

#include "runtime/protocol/machine.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "proto/wire.pb.h"
#include "transpiler/base/status.h"
#include "transpiler/base/text.h"

namespace blockmap::protocol {
namespace {

using std::chrono::milliseconds;
using Standing = Peer::Standing;

constexpr size_t kMostTextBytes = 4096;

bool IsLast(Kind kind) {
  return kind == Kind::kRefuse || kind == Kind::kAbort || kind == Kind::kBye ||
         kind == Kind::kStatus;
}

bool IsHeard(const Peer& peer) { return peer.standing < Standing::kParting; }

}  // namespace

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
    : options_(options), terms_(std::move(terms)), log_(std::move(log)) {}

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
    const bool was_member = peer.standing == Standing::kMember;
    Cut(peer);
    if (!was_member) return;
    return Fail(absl::UnavailableError(absl::StrCat(peer.name, " has been silent for ",
                                                    SecondsText(peer.silence),
                                                    ": it is stopped, dead or cut off")));
  }
  if (peer.ping_every > Duration::zero() && (peer.since_ping += elapsed) >= peer.ping_every) {
    peer.since_ping = {};
    To(peer).Add({Kind::kPing}, BytesOf(News(peer)));
  }
}

void Machine::Opened(Link& link, std::optional<int> dialed) {
  Peer& peer = *peers_.emplace_back(new Peer{.link = &link,
                                             .name = link.address(),
                                             .is_pserver = dialed.has_value(),
                                             .index = dialed.value_or(-1),
                                             .is_dialed = dialed.has_value(),
                                             .patience = options_.failure_timeout});
  peer_of_[&link] = &peer;
  if (!outcome_) return OnOpened(peer);
  Part(peer, Kind::kAbort, outcome_->ok() ? "the job is over" : outcome_->message());
}

std::span<std::byte> Machine::AwaitedPayload(const Link& link) const {
  const Peer& peer = *peer_of_.at(&link);
  if (!IsHeard(peer) || peer.header_bytes < sizeof(Header)) return {};
  return peer.payload.subspan(peer.payload_bytes);
}

void Machine::Received(Link& link, Bytes bytes) {
  Peer& peer = *peer_of_.at(&link);
  peer.silence = {};
  peer.received_bytes += std::ssize(bytes);
  while (!bytes.empty() && peer.standing != Standing::kCut) {
    size_t taken = 0;
    if (peer.header_bytes < sizeof(Header)) {
      taken = std::min(bytes.size(), sizeof(Header) - peer.header_bytes);
      std::memcpy(reinterpret_cast<std::byte*>(&peer.header) + peer.header_bytes, bytes.data(),
                  taken);
      if ((peer.header_bytes += taken) < sizeof(Header)) return;
      Reject(peer, StartRecord(peer));
    } else {
      taken = std::min<size_t>(bytes.size(), peer.header.payload_bytes - peer.payload_bytes);
      if (IsHeard(peer) && &peer.payload[peer.payload_bytes] != bytes.data()) {
        std::memcpy(&peer.payload[peer.payload_bytes], bytes.data(), taken);
      }
      peer.payload_bytes += static_cast<int64_t>(taken);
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
  if (!IsHeard(peer)) return absl::OkStatus();
  if (header.payload_bytes < 0) return Unexpected(header);
  const bool is_text = IsLast(header.kind) || header.kind == Kind::kPing;
  ASSIGN_OR_RETURN(peer.payload,
                   is_text ? PlaceInScratch(peer, header, kMostTextBytes) : Place(peer, header));
  return std::ssize(peer.payload) == header.payload_bytes ? absl::OkStatus() : Unexpected(header);
}

absl::Status Machine::EndRecord(Peer& peer) {
  const Kind kind = peer.header.kind;
  const bool was_member = peer.standing == Standing::kMember;
  const bool was_dialed = peer.is_dialed && IsHeard(peer);
  if (IsHeard(peer) && kind != Kind::kAbort && !(was_dialed && kind == Kind::kRefuse)) {
    RETURN_IF_ERROR(OnRecord(peer, peer.header, peer.payload));
  }
  if (peer.standing == Standing::kGuest && kind == Kind::kAbort) {
    log_(absl::StrCat(peer.name, " left before joining: ", TextOf(peer.payload)));
  }
  // The receiver of a last record closes the link, since only it knows that the record has arrived.
  if (IsLast(kind)) Cut(peer);
  if (was_member && kind == Kind::kAbort) Fail(absl::AbortedError(TextOf(peer.payload)));
  if (was_dialed && kind == Kind::kRefuse) {
    Fail(BadInput(peer.name, " refuses this process: ", TextOf(peer.payload)));
  }
  return absl::OkStatus();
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
  const bool was_member = peer->standing == Standing::kMember;
  Retire(*peer, Standing::kCut);
  if (was_member) {
    Fail(absl::UnavailableError(absl::StrCat(peer->name, " is gone: ", reason)));
  }
  std::erase(unflushed_, peer);
  std::erase_if(peers_, [&](const std::unique_ptr<Peer>& each) { return each.get() == peer; });
}

void Machine::Retire(Peer& peer, Standing standing) {
  const bool was_heard = IsHeard(peer);
  peer.standing = standing;
  if (was_heard) OnGone(peer);
}

void Machine::Cut(Peer& peer) {
  if (peer.standing == Standing::kCut) return;
  Retire(peer, Standing::kCut);
  peer.link->Close();
}

Outbox& Machine::To(Peer& peer) {
  if (!std::exchange(peer.unflushed, true)) unflushed_.push_back(&peer);
  return peer.link->outbox;
}

void Machine::Flush() {
  for (Peer* peer : unflushed_) {
    peer->unflushed = false;
    if (peer->standing != Standing::kCut) peer->link->Flush();
  }
  unflushed_.clear();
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
  hello.set_ping_milliseconds(wanted_ping_milliseconds());
  To(pserver).Add({.kind = Kind::kHello, .step = kVersion}, BytesOf(hello.SerializeAsString()));
}

void Machine::Part(Peer& peer, Kind kind, absl::string_view text) {
  if (!IsHeard(peer)) return;
  if (kind == Kind::kAbort) To(peer).DropUnsent();
  To(peer).Add({kind}, BytesOf(text.substr(0, kMostTextBytes)));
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

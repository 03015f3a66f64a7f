#include <algorithm>
#include <cmath>

#include "absl/strings/match.h"
#include "base/status.h"
#include "base/text.h"
#include "proto/wire.pb.h"
#include "runtime/client/client_machine.h"

namespace blockmap::client {
namespace {

using protocol::Bytes;
using protocol::Kind;
using protocol::PserverName;
using protocol::SecondsText;

constexpr int64_t kMaxWelcomeBytes = int64_t{64} << 20;

}  // namespace

ClientMachine::ClientMachine(const JobOptions& options, const BlockMap& map, int rank,
                             Buffers& buffers, protocol::Logger log, protocol::Terms terms)
    : Machine(options, std::move(terms), std::move(log)),
      map_(map),
      rank_(rank),
      buffers_(buffers),
      pservers_(map.pservers.size()),
      variables_(map.variables.size()),
      limits_(StateLimitsOf(map)),
      awaited_(std::ssize(pservers_)),
      owed_dones_(awaited_) {
  std::vector<int> block_counts(pservers_.size());
  for (size_t index = 0; index < variables_.size(); ++index) {
    const Variable& variable = map.variables[index];
    for (const Block& block : variable.blocks) {
      variables_[index].arena_indexes.push_back(block_counts[block.pserver]++);
      pservers_[block.pserver].takes_steps = true;
      if (variable.pull_rows) continue;
      pservers_[block.pserver].value_bytes += block.size_elements * variable.element_bytes();
    }
  }
  pservers_[0].takes_steps = true;
  for (int index = 0; index < std::ssize(map.persistables); ++index) {
    persistables_[map.persistables[index].name] = index;
  }
}

void ClientMachine::DialFailed(int pserver, const std::string& reason) {
  Fail(absl::UnavailableError(
      absl::StrCat("cannot connect to ", PserverName(map_, pserver), ": ", reason)));
}

void ClientMachine::OnOpened(Peer& peer) {
  peer.name = PserverName(map_, peer.index);
  peer.standing = Peer::Standing::kMember;
  pservers_[peer.index].peer = &peer;
  SayHello(peer, map_, false, rank_);
}

void ClientMachine::OnGone(Peer& peer) {
  if (pservers_[peer.index].peer != &peer) return;
  pservers_[peer.index].peer = nullptr;
  uncounted_.sent_bytes += peer.link->outbox.added_bytes();
  uncounted_.received_bytes += peer.received_bytes;
}

const OwnedBlock* ClientMachine::FindBlock(int pserver, int index) const {
  const std::vector<OwnedBlock>& blocks = buffers_.arena(pserver).blocks;
  return index >= 0 && index < std::ssize(blocks) ? &blocks[index] : nullptr;
}

absl::StatusOr<std::span<std::byte>> ClientMachine::Place(Peer& peer, const Header& header) {
  const Pserver& pserver = pservers_[peer.index];
  const OwnedBlock* owned = FindBlock(peer.index, header.index);
  switch (header.kind) {
    case Kind::kWelcome:
      return PlaceInScratch(peer, header, kMaxWelcomeBytes);
    case Kind::kJoin:
    case Kind::kDone:
    case Kind::kFinished:
    case Kind::kAssigned:
    case Kind::kUrgeSave:
      return std::span<std::byte>();
    case Kind::kSaved:
      return PlaceInScratch(peer, header, protocol::kChunkBytes);
    case Kind::kReduced:
      if (peer.index != 0 || !reducing_) break;
      return std::as_writable_bytes(
          reducing_->first(header.index == protocol::kReducedAll ? reducing_->size() : 0));
    case Kind::kState:
      if (peer.index != 0 || !pserver.owes_done || has_started_ ||
          header.payload_bytes > limits_.bytes) {
        break;
      }
      arriving_state_.resize(header.payload_bytes);
      return std::as_writable_bytes(std::span(arriving_state_));
    case Kind::kValues:
      if (owned == nullptr || owned->variable->pull_rows || pserver.shares_memory ||
          header.offset < 0 || header.size < 0 ||
          header.size > owned->block->size_elements - header.offset) {
        break;
      }
      return std::span(buffers_.ValuesOf(*owned) + header.offset * owned->element_bytes,
                       header.size * owned->element_bytes);
    case Kind::kRows: {
      if (owned == nullptr || pserver.owed_answers == 0) break;
      const Served& served = variables_[owned->variable_index];
      const std::vector<RowBatch::Part>& parts = served.pulled.parts();
      if (served.owed_parts == 0 || header.offset < 0 || header.offset >= std::ssize(parts)) break;
      const std::span<std::byte> values = served.pulled.ValuesOf(parts[header.offset]);
      if (PlaceOf(served.pulled, parts[header.offset], peer.index) == 0) return values;
      uncounted_.received_bytes += std::ssize(values);
      return std::span<std::byte>();
    }
    case Kind::kKeys:
      if (listing_ == nullptr || listing_->pserver != peer.index) break;
      return PlaceInScratch(peer, header, protocol::kMaxKeyBytes);
    case Kind::kRange:
      if (reading_.pserver != peer.index || reading_.asked_bytes == 0) break;
      return reading_.rest.first(reading_.asked_bytes);
    default:
      break;
  }
  return Unexpected(header);
}

absl::Status ClientMachine::OnRecord(Peer& peer, const Header& header, Bytes payload) {
  Pserver& pserver = pservers_[peer.index];
  switch (header.kind) {
    case Kind::kPing:
      pserver.news = protocol::TextOf(payload);
      pserver.is_saving = header.index == protocol::kSaving;
      if (pserver.is_saving) last_save_news_ = now();
      return absl::OkStatus();
    case Kind::kWelcome:
      return OnWelcome(peer, header, payload);
    case Kind::kJoin:
      all_have_joined_ = true;
      waiting_since_ = now();
      return absl::OkStatus();
    case Kind::kValues:
      return absl::OkStatus();
    case Kind::kUrgeSave:
      is_save_urgent_ = true;
      return absl::OkStatus();
    case Kind::kSaved:
      save_failure_ = protocol::TextOf(payload);
      return absl::OkStatus();
    case Kind::kDone:
      return OnDone(peer.index, header);
    case Kind::kState:
      return OnState(header);
    case Kind::kFinished:
      if (!std::exchange(pserver.owes_finished, false)) return Unexpected(header);
      break;
    case Kind::kAssigned:
      if (pserver.owed_receipts-- == 0) return Unexpected(header);
      break;
    case Kind::kKeys:
      if (outcome()) return absl::OkStatus();
      RETURN_IF_ERROR(OnKeys(header, payload));
      break;
    case Kind::kReduced:
      OnReduced(header);
      break;
    case Kind::kRows:
      --variables_[FindBlock(peer.index, header.index)->variable_index].owed_parts;
      break;
    case Kind::kRange:
      reading_.rest = reading_.rest.subspan(payload.size());
      reading_.offset_elements += std::ssize(payload) / reading_.element_bytes;
      waiting_since_ = now();
      AskNextRange();
      break;
    default:
      return Unexpected(header);
  }
  --pserver.owed_answers;
  --awaited_;
  return absl::OkStatus();
}

absl::Status ClientMachine::OnWelcome(Peer& peer, const Header& header, Bytes payload) {
  Pserver& pserver = pservers_[peer.index];
  proto::Welcome welcome;
  if (std::exchange(pserver.welcomed, true) ||
      !welcome.ParseFromArray(payload.data(), static_cast<int>(payload.size()))) {
    return Unexpected(header);
  }
  const std::string start = protocol::TextOf(protocol::BytesOf(welcome.start()));
  if (welcomes_ == 0) first_start_ = start;
  if (start != first_start_) {
    Fail(BadInput(peer.name, " has ", start, ", but another pserver ", first_start_,
                  "; give every pserver the same"));
    return absl::OkStatus();
  }
  if (welcomes_ == 0) keeps_checkpoints_ = welcome.keeps_checkpoints();
  if (keeps_checkpoints_ != welcome.keeps_checkpoints()) {
    Fail(BadInput("only one of ", peer.name, " and another pserver has --checkpoints; give it to ",
                  "every pserver"));
    return absl::OkStatus();
  }
  if (peer.index == 0)
    flags_ = {welcome.seed(), welcome.saves_by_default(), welcome.is_continued()};
  PingEvery(peer, welcome.ping_milliseconds());
  rate_is_settable_ &= welcome.rate_is_settable();
  for (int index = 0; index < welcome.scalars_size(); ++index) {
    scalars_[welcome.scalars(index)].places.emplace_back(peer.index, index);
  }
  pserver.shares_memory = peer.link->peer_memory() >= 0;
  if (pserver.shares_memory) {
    RETURN_IF_ERROR(buffers_.ShareWith(peer.index, peer.link->peer_memory()));
  }
  // Until every pserver has accepted it, this trainer can go away without ending the job.
  if (++welcomes_ < std::ssize(pservers_)) return absl::OkStatus();
  for (const Pserver& each : pservers_) To(*each.peer).Add({Kind::kJoin});
  return absl::OkStatus();
}

absl::Status ClientMachine::OnDone(int index, const Header& header) {
  Pserver& pserver = pservers_[index];
  if (!std::exchange(pserver.owes_done, false) ||
      (has_started_ && pserver.takes_steps && header.step != step_) || header.step < 0 ||
      header.step > protocol::kMaxSamples || welcomes_ < std::ssize(pservers_)) {
    return Unexpected(header);
  }
  if (pserver.shares_memory) {
    buffers_.Refresh(index);
    uncounted_.received_bytes += pserver.value_bytes;
  }
  if (has_stepped_ && !finished_) pserver.rate = protocol::FromField(header.offset);
  if (!has_started_) pserver.first_step = header.step;
  if (!has_started_ && index == 0)
    origin_ = static_cast<ValueOrigin>(std::clamp(header.index, 0, 2));
  announced_save_ = std::max(announced_save_, header.size);
  pserver.news.clear();
  --awaited_;
  if (--owed_dones_ > 0 || std::exchange(has_started_, true)) return absl::OkStatus();
  TakeUpSteps();
  // A first Done names a save that was ordered without this process, so it cannot be postponed.
  if (!outcome() && is_mark_due()) SendMark();
  return absl::OkStatus();
}

void ClientMachine::TakeUpSteps() {
  step_ = pservers_[0].first_step;
  for (const Pserver& pserver : pservers_) {
    if (!pserver.takes_steps || pserver.first_step == step_) continue;
    return Fail(absl::AbortedError(absl::StrCat("one pserver has ", Counted(step_, "step"),
                                                " of trainer ", rank_, " and another ",
                                                pserver.first_step, "; start them all again")));
  }
}

std::string ClientMachine::Awaited() const {
  const bool is_connecting = welcomes_ < std::ssize(pservers_);
  std::vector<int> late;
  for (int index = 0; index < std::ssize(pservers_); ++index) {
    const Pserver& pserver = pservers_[index];
    if (is_connecting ? pserver.welcomed : !pserver.owes_done && pserver.owed_answers == 0)
      continue;
    if (absl::StartsWith(pserver.news, "trainer") || (pserver.is_saving && !pserver.news.empty())) {
      return pserver.news;
    }
    late.push_back(index);
  }
  std::string first = PserverName(map_, late.front());
  if (late.size() == 1) return first;
  return absl::StrCat(first, late.size() == 2 ? " and pserver " : " and pservers ",
                      IndexRanges(std::span(late).subspan(1)));
}

std::string ClientMachine::News(const Peer& /*peer*/) const {
  return welcomes_ < std::ssize(pservers_) ? Awaited() : "";
}

void ClientMachine::OnTick() {
  const SaveRequest request = take_request_ && has_started_ ? take_request_() : SaveRequest::kNone;
  if (request != SaveRequest::kNone)
    AskForCheckpoint(request == SaveRequest::kSaveAndStop).IgnoreError();
  if (awaited_ == 0) return;
  const protocol::Duration waited = now() - waiting_since_;
  const bool is_connecting = welcomes_ < std::ssize(pservers_);
  if (is_connecting && waited >= options_.connect_timeout) {
    return Fail(absl::DeadlineExceededError(absl::StrCat("no answer from ", Awaited(), " within ",
                                                         SecondsText(options_.connect_timeout),
                                                         dial_hint_)));
  }
  if (all_have_joined_ && has_stepped_ && !finished_ && options_.step_timeout &&
      std::min(waited, now() - last_save_news_) >= *options_.step_timeout) {
    return Fail(absl::DeadlineExceededError(absl::StrCat("step ", step_, " timed out: trainer ",
                                                         rank_, " waited ", SecondsText(waited),
                                                         " for ", Awaited())));
  }
  if (std::min(waited, now() - last_report_) < report_period()) return;
  last_report_ = now();
  std::string stage = has_stepped_ ? absl::StrCat("step ", step_) : "starting";
  if (finished_) stage = absl::StrCat("done after ", Counted(step_, "step"));
  log_(absl::StrCat(stage, ": waiting ", SecondsText(waited), " for ", Awaited()));
}

double ClientMachine::learning_rate() const {
  for (const Pserver& pserver : pservers_) {
    if (!std::isnan(pserver.rate)) return pserver.rate;
  }
  return 0;
}

Traffic ClientMachine::traffic() const {
  Traffic traffic = uncounted_;
  for (const Pserver& pserver : pservers_) {
    if (pserver.peer == nullptr) continue;
    traffic.sent_bytes += pserver.peer->link->outbox.added_bytes();
    traffic.received_bytes += pserver.peer->received_bytes;
  }
  return traffic;
}

}  // namespace blockmap::client

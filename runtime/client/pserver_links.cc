#include "runtime/client/pserver_links.h"

#include <utility>

#include "runtime/job/options.h"

namespace blockmap::client {
namespace {

constexpr int64_t kMinFlushedBytes = int64_t{1} << 20;

}  // namespace

PserverLinks::PserverLinks(const BlockMap& map)
    : map_(map), roster_(map.pservers.size()), links_(map.pservers.size()) {}

void PserverLinks::Attach(const Roster& roster, const Calls& calls) {
  roster_ = roster;
  links_.resize(roster.size());
  const std::vector<bool> takes_steps = PserversThatTakeSteps(map_);
  can_share_answers_ = true;
  for (int pserver = 0; pserver < size(); ++pserver) {
    PserverLink& link = links_[pserver];
    if (roster.is_present[pserver]) {
      Connection* const connection = calls[pserver].connection;
      link = {connection, takes_steps[pserver], connection->peer_memory() >= 0};
    } else {
      const bool is_dead = pserver < calls.size() && calls[pserver].is_port_closed;
      link = {.may_write_late = (link.shares_memory || link.may_write_late) && !is_dead};
    }
    can_share_answers_ &= !link.may_write_late;
  }
}

void PserverLinks::Detach() {
  is_open_ = false;
  depository_ = nullptr;
}

bool PserverLinks::IsAttached(const Connection& connection) const {
  const int pserver = connection.peer()->index;
  return pserver < size() && links_[pserver].connection == &connection;
}

void PserverLinks::Deposit(const wire::Control& message, wire::Payload attachment) const {
  if (depository_ != nullptr) depository_->Send(message, 0, std::move(attachment));
}

void PserverLinks::QueueReady(int pserver, const Block& block) {
  if (!is_open_) return;
  std::vector<int64_t>& ready = links_[pserver].ready_blocks;
  ready.push_back(block.id);
  if (std::ssize(ready) == wire::kMaxReadyBlocks) QueueReadyBlocks(pserver);
}

void PserverLinks::QueueReadyBlocks(int pserver) {
  std::vector<int64_t>& ready = links_[pserver].ready_blocks;
  if (ready.empty()) return;
  const wire::Header header = {
      .kind = wire::Kind::kReady, .epoch = roster_.epoch, .size = std::ssize(ready)};
  Queue(pserver, header, wire::Payload{std::as_bytes(std::span(ready))});
  ready.clear();
}

void PserverLinks::NoteQueued(int pserver, int64_t gradient_bytes) {
  if ((links_[pserver].queued_bytes += gradient_bytes) >= kMinFlushedBytes) Flush(pserver);
}

void PserverLinks::Flush(int pserver) {
  QueueReadyBlocks(pserver);
  links_[pserver].queued_bytes = 0;
  if (Connection* const connection = OpenConnection(pserver)) connection->Flush();
}

void PserverLinks::OnGone(const Connection& connection) {
  if (depository_ == &connection) depository_ = nullptr;
  if (!IsAttached(connection)) return;
  links_[connection.peer()->index].connection = nullptr;
  AddTraffic({connection.sent_bytes(), connection.received_bytes()});
}

void PserverLinks::AddTraffic(Traffic traffic) {
  uncounted_.sent_bytes += traffic.sent_bytes;
  uncounted_.received_bytes += traffic.received_bytes;
}

Traffic PserverLinks::traffic() const {
  Traffic traffic = uncounted_;
  for (const PserverLink& link : links_) {
    if (link.connection == nullptr) continue;
    traffic.sent_bytes += link.connection->sent_bytes();
    traffic.received_bytes += link.connection->received_bytes();
  }
  return traffic;
}

}  // namespace blockmap::client

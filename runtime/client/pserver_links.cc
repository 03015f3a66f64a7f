#include "runtime/client/pserver_links.h"

#include "runtime/job/options.h"

namespace blockmap::client {
namespace {

constexpr int64_t kMinFlushedBytes = int64_t{1} << 20;

}  // namespace

PserverLinks::PserverLinks(const BlockMap& map) {
  for (const bool takes_steps : PserversThatTakeSteps(map)) {
    links_.push_back({.takes_steps = takes_steps});
  }
}

void PserverLinks::QueueReady(const Block& block) {
  PserverLink& link = links_[block.pserver];
  link.ready_blocks.push_back(block.id);
  if (std::ssize(link.ready_blocks) == wire::kMaxReadyBlocks) QueueReadyBlocks(link);
}

void PserverLinks::QueueReadyBlocks(PserverLink& link) {
  if (link.ready_blocks.empty()) return;
  link.connection->Queue(
      {.kind = wire::Kind::kReady, .epoch = link.epoch, .size = std::ssize(link.ready_blocks)},
      {std::as_bytes(std::span(link.ready_blocks))});
  link.ready_blocks.clear();
}

void PserverLinks::NoteQueued(int pserver, int64_t gradient_bytes) {
  if ((links_[pserver].queued_bytes += gradient_bytes) >= kMinFlushedBytes) Flush(pserver);
}

void PserverLinks::Flush(int pserver) {
  PserverLink& link = links_[pserver];
  QueueReadyBlocks(link);
  link.queued_bytes = 0;
  link.connection->Flush();
}

void PserverLinks::OnGone(const Connection& connection) {
  PserverLink& link = links_[connection.peer()->index];
  if (link.connection != &connection) return;
  link.connection = nullptr;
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

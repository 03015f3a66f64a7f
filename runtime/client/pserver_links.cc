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

void PserverLinks::NoteQueued(int pserver, int64_t gradient_bytes) {
  PserverLink& link = links_[pserver];
  if ((link.queued_bytes += gradient_bytes) < kMinFlushedBytes) return;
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

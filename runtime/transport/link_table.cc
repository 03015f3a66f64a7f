#include "runtime/transport/link_table.h"

namespace blockmap::transport {

EventLoop& LinkTable::TakeLoop() {
  const std::unique_lock lock = dispatcher_.Lock();
  EventLoop* best = &threads_.io(0);
  for (int index = 1; index < threads_.io_count(); ++index) {
    const int load = loads_[&threads_.io(index)];
    if (load < loads_[best]) best = &threads_.io(index);
  }
  ++loads_[best];
  return *best;
}

void LinkTable::Open(std::unique_ptr<Stream> stream, LocalPeer local, std::optional<int> dialed) {
  const auto forget = [this](SocketLink& lost) {
    --loads_[&lost.loop()];
    links_.erase(&lost);
  };
  const auto link = std::make_shared<SocketLink>(dispatcher_, TakeLoop(), std::move(stream),
                                                 std::move(local), forget);
  dispatcher_.Call([&] {
    links_[link.get()] = link;
    dispatcher_.node().Opened(*link, dialed);
  });
  link->ReadSoon();
}

void LinkTable::HangUpOn(pid_t process) const {
  for (const auto& each : links_) each.second->HangUpOn(process);
}

}  // namespace blockmap::transport

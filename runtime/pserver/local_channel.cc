#include "runtime/pserver/local_channel.h"

#include <cstring>

#include "base/log.h"

namespace blockmap::pserver {

void LocalChannel::Send(const wire::Control& message) {
  VLOG(2) << "to " << receiver_ << ": " << wire::Describe(message);
  const size_t size = message.ByteSizeLong();
  queue_.append(reinterpret_cast<const char*>(&size), sizeof(size));
  CHECK(message.AppendToString(&queue_));
}

void LocalChannel::Deliver(absl::FunctionRef<void(const wire::Control&)> receive) {
  for (size_t next = 0, size = 0; next < queue_.size(); next += sizeof(size) + size) {
    std::memcpy(&size, &queue_[next], sizeof(size));
    const wire::Message message;
    CHECK(message.Parse(wire::BytesOf(queue_).subspan(next + sizeof(size), size)));
    receive(*message);
  }
  queue_.clear();
}

}  // namespace blockmap::pserver

#include "runtime/connection/link.h"

#include "runtime/connection/connection.h"

namespace blockmap::connection {

void Link::SendFirst(std::string preamble) {
  preamble_ = std::move(preamble);
  unsent_preamble_ = wire::BytesOf(preamble_);
  Flush();
}

int64_t Link::unsent_bytes() const {
  return std::ssize(unsent_preamble_) + connection_->outbox().unsent_bytes();
}

std::span<const wire::Bytes> Link::Peek(size_t max_bytes, size_t max_pieces) {
  has_peeked_preamble_ = !unsent_preamble_.empty();
  if (has_peeked_preamble_) return {&unsent_preamble_, 1};
  return connection_->outbox().Peek(max_bytes, max_pieces);
}

void Link::Consume(size_t bytes) {
  if (has_peeked_preamble_) {
    unsent_preamble_ = unsent_preamble_.subspan(bytes);
  } else {
    connection_->outbox().Consume(bytes);
  }
}

}  // namespace blockmap::connection

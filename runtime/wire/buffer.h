// Memory that payloads are read into and sent from.
#pragma once

#include <memory>

#include "absl/algorithm/container.h"
#include "runtime/wire/frame.h"

namespace blockmap::wire {

// Links read and write payloads without the lock, and may still do so when the sender or receiver
// has moved on. So a payload names an owner, which the connection keeps until it is done with the
// bytes. Memory that outlives the network needs none.
using Owner = std::shared_ptr<const void>;

struct Payload {
  Bytes bytes;
  Owner owner;
};

struct Destination {
  std::span<std::byte> bytes;
  Owner owner;
};

// Its bytes are not cleared, so sizing one touches no page.
class Buffer {
 public:
  static std::shared_ptr<Buffer> CopyOf(Bytes bytes) {
    auto copy = std::make_shared<Buffer>();
    absl::c_copy(bytes, copy->Resize(bytes.size()).begin());
    return copy;
  }

  std::span<std::byte> bytes() const { return {memory_.get(), size_}; }

  // Forgets the contents. A buffer that is used again grows with room to spare, so that a step with
  // a few more rows than any before allocates nothing.
  std::span<std::byte> Resize(size_t size) {
    if (size > capacity_) {
      capacity_ = capacity_ == 0 ? size : size + size / 4;
      memory_ = std::make_unique_for_overwrite<std::byte[]>(capacity_);
    }
    size_ = size;
    return bytes();
  }

 private:
  std::unique_ptr<std::byte[]> memory_;
  size_t size_ = 0;
  size_t capacity_ = 0;
};

using SharedBuffer = std::shared_ptr<Buffer>;

// Resizes `buffer`, or replaces it if a connection or a task still has it.
inline Destination Reuse(SharedBuffer& buffer, size_t size) {
  if (buffer.use_count() != 1) buffer = std::make_shared<Buffer>();
  return {buffer->Resize(size), buffer};
}

// Both are empty for a null buffer.
inline Bytes BytesOf(const SharedBuffer& buffer) { return buffer ? buffer->bytes() : Bytes(); }
inline Payload PayloadOf(const SharedBuffer& buffer) { return {BytesOf(buffer), buffer}; }

}  // namespace blockmap::wire

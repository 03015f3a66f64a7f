// The stream of frames to one peer, from when they are added until they are no longer needed.
#pragma once

#include <vector>

#include "runtime/wire/buffer.h"

namespace blockmap::wire {

class Control;

// Nothing in it ever moves, so a link can write what it has peeked at while more is added. It keeps
// its memory, so a steady step allocates nothing. A position counts the stream's bytes.
class Outbox {
 public:
  // Both set the header's sizes. A payload is not copied unless it is short. Without an owner it
  // must stay as it is until the receiver has answered it: what has arrived is never sent again.
  void AddControl(const Control& message, RequestId request, Payload attachment);
  void AddData(Header header, Payload payload, Bytes more_payload);
  // Takes back whole frames that no link has peeked at, so that bad news is not held up.
  void DropUnsent();

  int64_t added_bytes() const { return end_; }
  int64_t unsent_bytes() const { return end_ - sent_; }
  int64_t held_bytes() const { return end_ - released_; }

  // From here on, what is sent is kept until it is acknowledged.
  void KeepSent() { keeps_sent_ = true; }
  // Whether the peer can have received just so many bytes.
  bool CanRewindTo(int64_t position) const { return position >= released_ && position <= end_; }
  void Rewind(int64_t position);
  // Returns false for a position that has not been reached.
  bool Acknowledge(int64_t position);

  // The next bytes of the stream. They hold until Consume.
  std::span<const Bytes> Peek(size_t max_bytes, size_t max_pieces);
  void Consume(size_t bytes);

 private:
  struct Segment {
    int64_t position;
    Bytes bytes;
    bool starts_frame;

    int64_t end() const { return position + std::ssize(bytes); }
  };
  // Room for headers, messages and short payloads.
  struct Chunk {
    Buffer buffer;
    size_t used = 0;
    int64_t end = 0;
  };
  struct Loan {
    Owner owner;
    int64_t end;
  };

  std::byte* AddOwn(size_t bytes, bool starts_frame);
  Chunk& ChunkWithRoom(size_t bytes);
  void AddPayload(Bytes bytes);
  void Keep(Owner owner);
  void Release();

  std::vector<Segment> segments_;
  size_t next_ = 0;            // The segment that holds `sent_`.
  std::vector<Chunk> chunks_;  // Oldest first.
  std::vector<Loan> loans_;
  std::vector<Bytes> peeked_;

  bool keeps_sent_ = false;
  int64_t released_ = 0;
  int64_t acknowledged_ = 0;
  int64_t sent_ = 0;
  int64_t peeked_end_ = 0;
  int64_t end_ = 0;
};

}  // namespace blockmap::wire

// Cuts a stream of bytes into frames.
#pragma once

#include <vector>

#include "runtime/wire/buffer.h"

namespace blockmap::wire {

// The decoder leaves the copying of payloads to its caller, who does that without the lock.
struct Copy {
  std::byte* to;
  Bytes from;
};

class Decoder {
 public:
  enum class Event {
    kNone,    // It needs more bytes, or needs the copies to be made.
    kHeader,  // A header has come. Check that its message is not too long.
    kStart,   // The message has come too. Call ReceiveInto, or else the payload is dropped.
    kFrame,   // The payload is in its place.
  };

  // Takes what it can from the front of `bytes`. After kNone with `copies`, make those, clear the
  // list and call again, even if no bytes are left.
  Event Next(Bytes& bytes, std::vector<Copy>& copies);

  // Of the frame that the last event was about.
  const Header& header() const { return shown_; }
  Bytes message() const { return message_.bytes(); }

  // `destination` has the size of the payload.
  void ReceiveInto(Destination destination) { destination_ = std::move(destination); }
  // The rest of this frame's payload is not wanted after all.
  void DropPayload() { destination_.bytes = {}; }
  // Nothing after a malformed header can be trusted to be a frame, so all of it is dropped.
  void DropAll() { stage_ = Stage::kBroken; }

  // Where the rest of a payload goes. A link may read straight into it, and pass that to Next.
  std::span<std::byte> AwaitedPayload() const;

  int64_t received_bytes() const { return received_bytes_; }
  void RestartCount() { received_bytes_ = 0; }

 private:
  enum class Stage { kHeader, kSizing, kMessage, kPayload, kBroken };

  Bytes Take(Bytes& bytes, size_t wanted);
  bool Fill(std::span<std::byte> target, Bytes& bytes);
  bool TakePayload(Bytes& bytes, std::vector<Copy>& copies);
  bool CanJoinBatch(Bytes bytes) const;

  Stage stage_ = Stage::kHeader;
  size_t filled_ = 0;  // Of the part that the stage is about.
  Header arriving_;
  Header shown_;
  Buffer message_;
  Destination destination_;
  // Frames whose last copy is yet to be made. A run of dense frames waits here together, so that
  // the lock is taken twice for the run, and not for each.
  std::vector<Header> copying_;
  size_t next_copied_ = 0;
  int64_t received_bytes_ = 0;
};

}  // namespace blockmap::wire

// The records that wait to be sent on one link.
#pragma once

#include <vector>

#include "runtime/protocol/record.h"

namespace blockmap::protocol {

// It keeps its memory, so a steady step allocates nothing.
class Outbox {
 public:
  // These three set the header's payload_bytes. The first returns where to write the payload, which
  // is not aligned and holds until the next call.
  std::span<std::byte> Reserve(Header header, int64_t payload_bytes);
  void Add(const Header& header, Bytes payload = {});
  // The payload must stay as it is until the receiver has answered it or the link is lost.
  void Lend(Header header, Bytes payload, Bytes more_payload = {});
  // Takes back whole records that no byte has been peeked of, so that bad news is not held up.
  void DropUnsent();

  bool empty() const { return sending_.next == sending_.pieces.size() && filling_.pieces.empty(); }
  int64_t added_bytes() const { return added_bytes_; }

  // The memory that its own copies take.
  int64_t held_bytes() const {
    return static_cast<int64_t>(filling_.used + sending_.used + sent_.used);
  }

  // From here on, what is sent is kept until it is acknowledged. Lent payloads are still not
  // copied: one that has not arrived has not been answered.
  void KeepSent() { keeps_sent_ = true; }
  // A position counts the stream's bytes. These two return false for one that cannot be right.
  bool Acknowledge(int64_t position);
  // Goes on with the stream of a link that was lost. What was added before is no part of that.
  bool Continue(const Outbox& broken, int64_t position);

  // For the transport. The next bytes of the stream, which hold until the next Peek.
  std::span<const Bytes> Peek(size_t most_bytes, size_t most_pieces);
  void Consume(size_t bytes);

 private:
  struct Piece {
    const std::byte* lent;  // If null, the piece lies in the batch's own bytes.
    size_t offset;
    size_t size;
    bool starts_record;
  };
  struct Batch {
    std::vector<std::byte> bytes;  // Its size is the most that it has held.
    size_t used = 0;
    std::vector<Piece> pieces;
    size_t next = 0;

    std::span<std::byte> AddRoom(size_t size, bool starts_record);
    // `piece` is one of `from`.
    void AddCopy(const Batch& from, const Piece& piece);
  };

  std::span<std::byte> AddOwn(const Header& header, size_t room);

  // Records are added to one while the transport reads the other, which therefore never moves.
  Batch filling_;
  Batch sending_;
  std::vector<Bytes> peeked_;
  int64_t added_bytes_ = 0;
  int64_t position_ = 0;  // Of the first byte that is not consumed.

  bool keeps_sent_ = false;
  Batch sent_;
  int64_t sent_position_ = 0;  // Of its first byte.
};

}  // namespace blockmap::protocol

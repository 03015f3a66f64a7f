#include "runtime/protocol/outbox.h"

#include <algorithm>
#include <cstring>

namespace blockmap::protocol {
namespace {

// Copying less than this is cheaper than a piece of its own.
constexpr int64_t kMinLentBytes = 1024;

}  // namespace

std::span<std::byte> Outbox::Batch::AddRoom(size_t size, bool starts_record) {
  const size_t start = used;
  used += size;
  if (used > bytes.size()) bytes.resize(used + used / 4);
  if (!pieces.empty() && pieces.back().lent == nullptr) {
    pieces.back().size += size;
  } else {
    pieces.push_back({nullptr, start, size, starts_record});
  }
  return std::span(bytes).subspan(start, size);
}

void Outbox::Batch::AddCopy(const Batch& from, const Piece& piece) {
  if (piece.lent != nullptr) return pieces.push_back({piece.lent, piece.offset, piece.size, false});
  std::memcpy(AddRoom(piece.size, false).data(), &from.bytes[piece.offset], piece.size);
}

std::span<std::byte> Outbox::AddOwn(const Header& header, size_t room) {
  const std::span<std::byte> record = filling_.AddRoom(sizeof(header) + room, true);
  std::memcpy(record.data(), &header, sizeof(header));
  added_bytes_ += static_cast<int64_t>(sizeof(header)) + header.payload_bytes;
  return record.subspan(sizeof(header));
}

std::span<std::byte> Outbox::Reserve(Header header, int64_t payload_bytes) {
  header.payload_bytes = payload_bytes;
  return AddOwn(header, payload_bytes);
}

void Outbox::Add(const Header& header, Bytes payload) {
  std::ranges::copy(payload, Reserve(header, std::ssize(payload)).begin());
}

void Outbox::Lend(Header header, Bytes payload, Bytes more_payload) {
  header.payload_bytes = std::ssize(payload) + std::ssize(more_payload);
  if (header.payload_bytes < kMinLentBytes) {
    const std::span<std::byte> room = AddOwn(header, header.payload_bytes);
    std::ranges::copy(more_payload, std::ranges::copy(payload, room.begin()).out);
    return;
  }
  AddOwn(header, 0);
  for (const Bytes piece : {payload, more_payload}) {
    if (!piece.empty()) filling_.pieces.push_back({piece.data(), 0, piece.size(), false});
  }
}

void Outbox::DropUnsent() {
  // Returns whether a record starts at or after `first`.
  const auto drop = [](Batch& batch, size_t first) {
    const auto end = batch.pieces.end();
    const auto start = std::ranges::find(batch.pieces.begin() + static_cast<ptrdiff_t>(first), end,
                                         true, &Piece::starts_record);
    batch.pieces.erase(start, end);
    return start != end;
  };
  if (drop(sending_, std::min(sending_.pieces.size(), sending_.next + peeked_.size()))) {
    filling_.pieces.clear();
  }
  drop(filling_, 0);
  filling_.used = 0;
  for (const Piece& piece : filling_.pieces) {
    if (piece.lent == nullptr) filling_.used = piece.offset + piece.size;
  }
}

bool Outbox::Acknowledge(int64_t position) {
  if (position > added_bytes_) return false;
  auto left = static_cast<size_t>(std::clamp(position, sent_position_, position_) - sent_position_);
  sent_position_ += static_cast<int64_t>(left);
  size_t own_bytes = 0;
  for (Piece& piece : sent_.pieces) {
    const size_t taken = std::min(left, piece.size);
    left -= taken;
    piece.size -= taken;
    piece.offset += taken;
    if (piece.lent != nullptr) continue;
    own_bytes += taken;
    piece.offset -= own_bytes;
  }
  std::erase_if(sent_.pieces, [](const Piece& piece) { return piece.size == 0; });
  sent_.used -= own_bytes;
  if (own_bytes > 0) std::memmove(sent_.bytes.data(), sent_.bytes.data() + own_bytes, sent_.used);
  return true;
}

bool Outbox::Continue(const Outbox& broken, int64_t position) {
  if (position < broken.sent_position_ || position > broken.added_bytes_) return false;
  position_ += position - added_bytes_;
  sent_position_ += position - added_bytes_;
  added_bytes_ = broken.added_bytes_;
  auto arrived = static_cast<size_t>(position - broken.sent_position_);
  for (const Batch* batch : {&broken.sent_, &broken.sending_, &broken.filling_}) {
    for (const Piece& piece : std::span(batch->pieces).subspan(batch->next)) {
      const size_t skipped = std::min(arrived, piece.size);
      arrived -= skipped;
      if (skipped == piece.size) continue;
      filling_.AddCopy(*batch, {piece.lent, piece.offset + skipped, piece.size - skipped});
    }
  }
  return true;
}

std::span<const Bytes> Outbox::Peek(size_t most_bytes, size_t most_pieces) {
  if (sending_.next == sending_.pieces.size()) {
    sending_.pieces.clear();
    sending_.used = sending_.next = 0;
    std::swap(sending_, filling_);
  }
  peeked_.clear();
  for (const Piece& piece : std::span(sending_.pieces).subspan(sending_.next)) {
    if (most_bytes == 0 || peeked_.size() == most_pieces) break;
    const std::byte* base = piece.lent != nullptr ? piece.lent : sending_.bytes.data();
    most_bytes -=
        peeked_.emplace_back(base + piece.offset, std::min(piece.size, most_bytes)).size();
  }
  return peeked_;
}

void Outbox::Consume(size_t bytes) {
  peeked_.clear();
  position_ += static_cast<int64_t>(bytes);
  while (bytes > 0) {
    Piece& piece = sending_.pieces[sending_.next];
    const size_t taken = std::min(bytes, piece.size);
    if (keeps_sent_) sent_.AddCopy(sending_, {piece.lent, piece.offset, taken});
    piece = {piece.lent, piece.offset + taken, piece.size - taken, false};
    bytes -= taken;
    if (piece.size == 0) ++sending_.next;
  }
}

}  // namespace blockmap::protocol

#include "runtime/protocol/outbox.h"

#include <algorithm>
#include <cstring>

namespace blockmap::protocol {
namespace {

// Copying less than this is cheaper than a piece of its own.
constexpr int64_t kLeastLentBytes = 1024;

}  // namespace

std::span<std::byte> Outbox::AddOwn(const Header& header, size_t room) {
  const size_t start = filling_.used;
  const size_t size = sizeof(header) + room;
  filling_.used += size;
  if (filling_.used > filling_.bytes.size())
    filling_.bytes.resize(filling_.used + filling_.used / 4);
  std::memcpy(&filling_.bytes[start], &header, sizeof(header));
  if (!filling_.pieces.empty() && filling_.pieces.back().lent == nullptr) {
    filling_.pieces.back().size += size;
  } else {
    filling_.pieces.push_back({nullptr, start, size, true});
  }
  added_bytes_ += static_cast<int64_t>(sizeof(header)) + header.payload_bytes;
  return std::span(filling_.bytes).subspan(start + sizeof(header), room);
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
  if (header.payload_bytes < kLeastLentBytes) {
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
  filling_.pieces.clear();
  filling_.used = 0;
  std::vector<Piece>& pieces = sending_.pieces;
  const auto unpeeked = pieces.begin() + static_cast<ptrdiff_t>(std::min(
                                             pieces.size(), sending_.next + peeked_.size()));
  pieces.erase(std::ranges::find(unpeeked, pieces.end(), true, &Piece::starts_record),
               pieces.end());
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
  while (bytes > 0) {
    Piece& piece = sending_.pieces[sending_.next];
    const size_t taken = std::min(bytes, piece.size);
    piece = {piece.lent, piece.offset + taken, piece.size - taken, false};
    bytes -= taken;
    if (piece.size == 0) ++sending_.next;
  }
}

}  // namespace blockmap::protocol

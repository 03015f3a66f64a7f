#include "runtime/wire/outbox.h"

#include <algorithm>
#include <cstring>

#include "proto/wire.pb.h"

namespace blockmap::wire {
namespace {

// Copying less than this is cheaper than a piece of its own.
constexpr size_t kMinLentBytes = 1024;
static_assert(kMaxReadyBlocks * sizeof(int64_t) < kMinLentBytes);
constexpr size_t kOutboxChunkBytes = size_t{16} << 10;
constexpr size_t kMaxIdleChunks = 8;

}  // namespace

Outbox::Chunk& Outbox::ChunkWithRoom(size_t bytes) {
  if (!chunks_.empty()) {
    Chunk& last = chunks_.back();
    if (last.end <= released_) last.used = 0;
    if (last.used + bytes <= last.buffer.bytes().size()) return last;
  }
  if (!chunks_.empty() && chunks_.front().end <= released_) {
    std::rotate(chunks_.begin(), chunks_.begin() + 1, chunks_.end());
  } else {
    chunks_.emplace_back();
  }
  chunks_.back().buffer.Resize(std::max(bytes, kOutboxChunkBytes));
  chunks_.back().used = 0;
  return chunks_.back();
}

std::byte* Outbox::AddOwn(size_t bytes, bool starts_frame) {
  Chunk& chunk = ChunkWithRoom(bytes);
  std::byte* const room = chunk.buffer.bytes().data() + chunk.used;
  Segment* const last = next_ < segments_.size() ? &segments_.back() : nullptr;
  if (last != nullptr && chunk.used > 0 && last->bytes.data() + last->bytes.size() == room) {
    last->bytes = {last->bytes.data(), last->bytes.size() + bytes};
  } else {
    segments_.push_back({end_, {room, bytes}, starts_frame});
  }
  chunk.used += bytes;
  chunk.end = end_ += static_cast<int64_t>(bytes);
  return room;
}

void Outbox::AddPayload(Bytes bytes) {
  if (bytes.size() >= kMinLentBytes) {
    segments_.push_back({end_, bytes, false});
    end_ += std::ssize(bytes);
  } else if (!bytes.empty()) {
    std::memcpy(AddOwn(bytes.size(), false), bytes.data(), bytes.size());
  }
}

void Outbox::Keep(Owner owner) {
  if (owner == nullptr) return;
  if (!loans_.empty() && loans_.back().owner == owner) loans_.pop_back();
  loans_.push_back({std::move(owner), end_});
}

void Outbox::AddControl(const Control& message, RequestId request, Payload attachment) {
  const Header header = {.message_bytes = static_cast<uint32_t>(message.ByteSizeLong()),
                         .request = request,
                         .payload_bytes = std::ssize(attachment.bytes)};
  std::byte* const room = AddOwn(sizeof(header) + header.message_bytes, true);
  std::memcpy(room, &header, sizeof(header));
  message.SerializeWithCachedSizesToArray(reinterpret_cast<uint8_t*>(room + sizeof(header)));
  AddPayload(attachment.bytes);
  Keep(std::move(attachment.owner));
}

void Outbox::AddData(Header header, Payload payload, Bytes more_payload) {
  header.payload_bytes = std::ssize(payload.bytes) + std::ssize(more_payload);
  std::memcpy(AddOwn(sizeof(header), true), &header, sizeof(header));
  AddPayload(payload.bytes);
  AddPayload(more_payload);
  Keep(std::move(payload.owner));
}

void Outbox::DropUnsent() {
  const auto first = std::ranges::find_if(segments_, [&](const Segment& segment) {
    return segment.starts_frame && segment.position >= std::max(sent_, peeked_end_);
  });
  if (first == segments_.end()) return;
  end_ = first->position;
  segments_.erase(first, segments_.end());
}

void Outbox::Release() {
  released_ = keeps_sent_ ? std::min(acknowledged_, sent_) : sent_;
  const auto needed = std::ranges::upper_bound(segments_, released_, {}, &Segment::end);
  // Not at every call, which would move a long queue again and again.
  if (const size_t done = needed - segments_.begin(); 2 * done >= segments_.size()) {
    segments_.erase(segments_.begin(), needed);
    next_ -= done;
  }
  std::erase_if(loans_, [&](const Loan& loan) { return loan.end <= released_; });
  if (released_ == end_ && chunks_.size() > kMaxIdleChunks) chunks_.resize(kMaxIdleChunks);
}

bool Outbox::Acknowledge(int64_t position) {
  if (position > end_) return false;
  acknowledged_ = std::max(acknowledged_, position);
  Release();
  return true;
}

void Outbox::Rewind(int64_t position) {
  acknowledged_ = sent_ = peeked_end_ = position;
  next_ = std::ranges::upper_bound(segments_, position, {}, &Segment::end) - segments_.begin();
  Release();
}

std::span<const Bytes> Outbox::Peek(size_t max_bytes, size_t max_pieces) {
  peeked_.clear();
  peeked_end_ = sent_;
  for (const Segment& segment : std::span(segments_).subspan(next_)) {
    if (max_bytes == 0 || peeked_.size() == max_pieces) break;
    const Bytes rest = segment.bytes.subspan(peeked_end_ - segment.position);
    const Bytes piece = peeked_.emplace_back(rest.first(std::min(rest.size(), max_bytes)));
    max_bytes -= piece.size();
    peeked_end_ += std::ssize(piece);
  }
  return peeked_;
}

void Outbox::Consume(size_t bytes) {
  peeked_end_ = sent_ += static_cast<int64_t>(bytes);
  while (next_ < segments_.size() && segments_[next_].end() <= sent_) ++next_;
  Release();
}

}  // namespace blockmap::wire

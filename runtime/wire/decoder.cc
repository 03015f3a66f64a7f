#include "runtime/wire/decoder.h"

#include <algorithm>
#include <cstring>

#include "absl/algorithm/container.h"

namespace blockmap::wire {

Bytes Decoder::Take(Bytes& bytes, size_t wanted) {
  const Bytes taken = bytes.first(std::min(bytes.size(), wanted));
  bytes = bytes.subspan(taken.size());
  received_bytes_ += std::ssize(taken);
  return taken;
}

bool Decoder::Fill(std::span<std::byte> target, Bytes& bytes) {
  const Bytes taken = Take(bytes, target.size() - filled_);
  absl::c_copy(taken, target.subspan(filled_).begin());
  if ((filled_ += taken.size()) < target.size()) return false;
  filled_ = 0;
  return true;
}

std::span<std::byte> Decoder::AwaitedPayload() const {
  if (stage_ != Stage::kPayload || destination_.bytes.empty()) return {};
  return destination_.bytes.subspan(filled_);
}

bool Decoder::TakePayload(Bytes& bytes, std::vector<Copy>& copies) {
  const auto size = static_cast<size_t>(arriving_.payload_bytes);
  std::byte* const to = AwaitedPayload().data();
  const Bytes taken = Take(bytes, size - filled_);
  if (to != nullptr && !taken.empty() && to != taken.data()) copies.push_back({to, taken});
  if ((filled_ += taken.size()) < size) return false;
  filled_ = 0;
  return true;
}

// Only dense frames have destinations that do not depend on the frames before them.
bool Decoder::CanJoinBatch(Bytes bytes) const {
  if (!IsDense(copying_.back().kind) || bytes.size() < sizeof(Header)) return false;
  Header next;
  std::memcpy(&next, bytes.data(), sizeof(next));
  return IsDense(next.kind);
}

Decoder::Event Decoder::Next(Bytes& bytes, std::vector<Copy>& copies) {
  while (stage_ != Stage::kBroken) {
    if (!copying_.empty() && copies.empty()) {
      shown_ = copying_[next_copied_++];
      if (next_copied_ == copying_.size()) {
        copying_.clear();
        next_copied_ = 0;
      }
      return Event::kFrame;
    }
    switch (stage_) {
      case Stage::kHeader:
        if (!copying_.empty() && !CanJoinBatch(bytes)) return Event::kNone;
        if (!Fill(std::as_writable_bytes(std::span(&arriving_, 1)), bytes)) return Event::kNone;
        shown_ = arriving_;
        stage_ = Stage::kSizing;
        return Event::kHeader;
      case Stage::kSizing:
        message_.Resize(arriving_.message_bytes);
        stage_ = Stage::kMessage;
        break;
      case Stage::kMessage:
        if (!Fill(message_.bytes(), bytes)) return Event::kNone;
        // The owner stays, since copies of the batch may still point into its memory.
        DropPayload();
        shown_ = arriving_;
        stage_ = Stage::kPayload;
        return Event::kStart;
      default:
        if (!TakePayload(bytes, copies)) return Event::kNone;
        copying_.push_back(arriving_);
        stage_ = Stage::kHeader;
    }
    if (copies.empty() && stage_ == Stage::kHeader) destination_ = {};
  }
  bytes = {};
  return Event::kNone;
}

}  // namespace blockmap::wire

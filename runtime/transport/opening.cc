#include "runtime/transport/opening.h"

namespace blockmap::transport {

bool SendOpening(Stream& stream, uint16_t code, const std::string& text) {
  const OpeningReader::Head head = {.code = code, .text_bytes = static_cast<uint16_t>(text.size())};
  const std::array pieces = {wire::Bytes(std::as_bytes(std::span(&head, 1))), wire::BytesOf(text)};
  return stream.Write(pieces).bytes == sizeof(head) + text.size() && !stream.has_buffered();
}

OpeningReader::Progress OpeningReader::Continue(Stream& stream) {
  const auto fill = [&](std::span<std::byte> room) {
    const Stream::Result result = room.empty() ? Stream::Result() : stream.Read(room);
    read_ += result.bytes;
    if (result.bytes == room.size()) return Progress::kDone;
    return result.has_ended ? Progress::kHungUp : Progress::kPending;
  };
  if (read_ < sizeof(head_)) {
    const Progress progress = fill(std::as_writable_bytes(std::span(&head_, 1)).subspan(read_));
    if (head_.magic != Head().magic) return Progress::kForeign;
    if (progress != Progress::kDone) return progress;
    if (head_.text_bytes > wire::kMaxTextBytes) return Progress::kForeign;
    text_.resize(head_.text_bytes);
  }
  return fill(std::as_writable_bytes(std::span(text_)).subspan(read_ - sizeof(head_)));
}

}  // namespace blockmap::transport

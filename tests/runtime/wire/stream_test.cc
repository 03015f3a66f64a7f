// What an outbox sends is what a decoder receives, however the bytes are cut and wherever a link
// drops.
#include <gmock/gmock.h>

#include <cstring>
#include <deque>
#include <random>

#include "proto/wire.pb.h"
#include "runtime/wire/decoder.h"
#include "runtime/wire/outbox.h"

namespace blockmap::wire {
namespace {

using ::testing::ElementsAre;

std::string TextOf(Bytes bytes) { return {ItemsOf<char>(bytes).data(), bytes.size()}; }

std::string Drain(Outbox& outbox, size_t max_bytes = SIZE_MAX) {
  std::string text;
  for (const Bytes piece : outbox.Peek(max_bytes, SIZE_MAX)) text += TextOf(piece);
  outbox.Consume(text.size());
  return text;
}

// Notes each frame's request id and payload at the moment when the frame is said to be whole.
class Receiver {
 public:
  void Receive(const std::string& text) {
    Bytes bytes = BytesOf(text);
    for (std::vector<Copy> copies;;) {
      const Decoder::Event event = decoder_.Next(bytes, copies);
      if (event == Decoder::Event::kStart) {
        decoder_.ReceiveInto(Reuse(arriving_.emplace_back(), decoder_.header().payload_bytes));
      } else if (event == Decoder::Event::kFrame) {
        frames.emplace_back(decoder_.header().request, TextOf(arriving_.front()->bytes()));
        arriving_.pop_front();
      } else if (event == Decoder::Event::kNone) {
        if (copies.empty()) return;
        for (const Copy& copy : copies) std::memcpy(copy.to, copy.from.data(), copy.from.size());
        copies.clear();
      }
    }
  }

  int64_t received_bytes() const { return decoder_.received_bytes(); }

  std::vector<std::pair<RequestId, std::string>> frames;

 private:
  Decoder decoder_;
  std::deque<SharedBuffer> arriving_;
};

void AddFrame(Outbox& outbox, Kind kind, RequestId request, const std::string& payload) {
  const SharedBuffer owned = Buffer::CopyOf(BytesOf(payload));
  Control message;
  message.mutable_bye();
  kind == Kind::kControl ? outbox.AddControl(message, request, PayloadOf(owned))
                         : outbox.AddData({.kind = kind, .request = request}, PayloadOf(owned), {});
}

TEST(WireStream, EveryFrameArrivesOnceThroughRandomCutsAndDrops) {
  for (int seed = 0; seed < 40; ++seed) {
    std::mt19937 random(seed);
    Outbox outbox;
    outbox.KeepSent();
    Receiver receiver;
    std::vector<std::pair<RequestId, std::string>> sent;
    while (sent.size() < 60 || receiver.received_bytes() < outbox.added_bytes()) {
      const size_t size = random() % (size_t{1} << (random() % 16));
      const unsigned action = random() % 8;
      if (action < 2 && sent.size() < 60) {
        std::string payload(size, ' ');
        for (char& letter : payload) letter = static_cast<char>(random());
        const Kind kind = std::array{Kind::kControl, Kind::kGradient, Kind::kRows}[random() % 3];
        AddFrame(outbox, kind, sent.size(), payload);
        sent.emplace_back(sent.size(), payload);
      } else if (action == 2) {
        ASSERT_TRUE(outbox.Acknowledge(receiver.received_bytes()));
      } else if (action == 3) {
        Drain(outbox, size);  // These are lost with the link.
        ASSERT_TRUE(outbox.CanRewindTo(receiver.received_bytes()));
        outbox.Rewind(receiver.received_bytes());
      } else {
        receiver.Receive(Drain(outbox, size));
      }
    }
    ASSERT_TRUE(receiver.frames == sent) << "seed " << seed;
  }
}

TEST(WireStream, ALentPayloadIsHeldUntilItIsAcknowledged) {
  Outbox outbox;
  outbox.KeepSent();
  const SharedBuffer payload = Buffer::CopyOf(BytesOf(std::string(5000, 'x')));
  outbox.AddData({.kind = Kind::kValues}, PayloadOf(payload), {});
  const int64_t size = std::ssize(Drain(outbox));
  EXPECT_FALSE(outbox.Acknowledge(size + 1));
  EXPECT_TRUE(outbox.Acknowledge(size - 1));
  EXPECT_EQ(payload.use_count(), 2);
  EXPECT_TRUE(outbox.Acknowledge(size));
  EXPECT_EQ(payload.use_count(), 1);
  EXPECT_FALSE(outbox.CanRewindTo(size - 1));
}

TEST(WireStream, BadNewsOvertakesOnlyFramesThatHaveNotBegun) {
  Outbox outbox;
  Receiver receiver;
  const std::string payload(5000, 'x');
  for (const RequestId request : {1, 2, 3}) AddFrame(outbox, Kind::kValues, request, payload);
  receiver.Receive(Drain(outbox, 100));
  outbox.DropUnsent();
  AddFrame(outbox, Kind::kControl, 4, "");
  receiver.Receive(Drain(outbox));
  EXPECT_THAT(receiver.frames, ElementsAre(::testing::Pair(1, payload), ::testing::Pair(4, "")));
}

}  // namespace
}  // namespace blockmap::wire

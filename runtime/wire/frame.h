// What processes send each other: a stream of frames. Each has a header, then a control message if
// it is a control frame, and then a payload. docs/protocol.md describes the kinds.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/strings/string_view.h"

namespace blockmap::wire {

inline constexpr uint32_t kVersion = 9;

inline constexpr uint32_t kFirstEpoch = 1;

enum class Kind : uint16_t {
  kControl = 1,
  kGradient,
  kOffer,  // A copy of a gradient that may still change, sent ahead of its step.
  kValues,
  kRowGradient,
  kLookup,
  kRows,
  kReady,     // Ids of blocks whose whole gradients are in shared memory, or as they were offered.
  kCombined,  // A block's whole gradient from all trainers, which answers a preview.
};

// Where the values of rows are. Their ids are always in the payload.
enum class Encoding : uint8_t {
  kInline,  // In the payload.
  kShared,  // In the trainer's shared memory.
};

// The type of the values of rows.
enum class Precision : uint8_t {
  kExact,    // The table's own.
  kTransit,  // Its `transit_dtype`.
};

// Unique among a trainer's requests that await their answers.
using RequestId = uint32_t;

struct Header {
  Kind kind = Kind::kControl;
  Encoding encoding = Encoding::kInline;
  Precision precision = Precision::kExact;
  uint32_t message_bytes = 0;
  uint32_t epoch = 0;
  RequestId request = 0;
  int64_t block = 0;  // Its id in the map.
  // A range of the block. Dense frames count elements, and the others rows, without an offset.
  int64_t offset = 0;
  int64_t size = 0;
  int64_t shared_offset = 0;  // In bytes: where rows are in the trainer's shared memory.
  int64_t payload_bytes = 0;
};
static_assert(sizeof(Header) == 56 && std::endian::native == std::endian::little);

inline bool IsDense(Kind kind) { return kind >= Kind::kGradient && kind <= Kind::kValues; }

// Dense frames have at most this much payload, so that the receiver can start on the first.
inline constexpr int64_t kChunkBytes = int64_t{1} << 20;
// The ids of one such frame are few enough for an outbox to copy them.
inline constexpr int64_t kMaxReadyBlocks = 120;
inline constexpr int64_t kMaxTextBytes = 4096;
// A message from a peer that has not joined, and the most from one that has.
inline constexpr int64_t kMaxStrangerMessageBytes = 2 * kMaxTextBytes;
inline constexpr int64_t kMaxMemberMessageBytes = int64_t{1} << 20;
inline constexpr int64_t kMaxStatusBytes = int64_t{16} << 20;
inline constexpr int64_t kMaxRangeBytes = int64_t{4} << 20;
inline constexpr int64_t kMaxKeyBytes = int64_t{1} << 30;
inline constexpr int64_t kMaxPlanBytes = int64_t{1} << 30;
inline constexpr int64_t kMaxReducedValues = int64_t{1} << 16;
inline constexpr int64_t kMaxPurposeBytes = 256;
inline constexpr int64_t kMaxSamples = int64_t{1} << 40;

using Bytes = std::span<const std::byte>;

inline Bytes BytesOf(absl::string_view text) {
  return std::as_bytes(std::span(text.data(), text.size()));
}

// Payloads are received into memory that is aligned for any of our types.
template <typename T>
std::span<const T> ItemsOf(Bytes payload) {
  return {reinterpret_cast<const T*>(payload.data()), payload.size() / sizeof(T)};
}

}  // namespace blockmap::wire

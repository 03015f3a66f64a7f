// What processes send each other: a stream of records, each a header and a payload.
// docs/protocol.md says what the fields of each kind mean.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/strings/string_view.h"

namespace blockmap::protocol {

inline constexpr int64_t kVersion = 4;

enum class Kind : uint32_t {
  // The numbers and layout of these five hold in every version.
  kHello = 1,
  kRefuse,
  kAbort,
  kAskStatus,
  kStatus,

  kWelcome,
  kJoin,
  kPing,
  kBye,
  kOpen,
  kScalar,
  kGradient,
  kGradientRows,
  kClose,
  kValues,
  kDone,
  kAskRows,
  kRows,
  kAskRange,
  kRange,
  kFinish,
  kPartialTotals,
  kTotals,
  kFinished,

  // Making a dropped connection again.
  kAck,
  kRejoin,
  kRejoined,

  // Checkpoints.
  kLoad,
  kLoaded,
  kGo,
  kState,
  kAskSave,
  kMark,
  kSave,
  kSaved,

  kPlan,  // For a pserver that has none.

  // For trainers whose loop is the user's.
  kOffer,
  kAbsent,
  kAskValues,
  kAssign,
  kAssigned,
  kReduce,
  kReduced,

  // For hashed tables.
  kAskKeys,
  kKeys,
  kAssignKeys,

  // Putting off a checkpoint.
  kPostpone,
  kCancelSave,

  // Applying an async step on all pservers or on none.
  kPrepared,
  kCommit,
  kWithdraw,
  kDiscard,

  kRetainKeys,    // For loading a hashed table.
  kUrgeSave,      // The job must stop, so its last save cannot be postponed.
  kUpdateFailed,  // Pserver 0 ends the job with it, once the save before it is settled.
};

// The `size` of an AskValues record: what the trainer wants before the Done that answers it.
enum Request : int64_t { kLeaveToWrite, kFreshValues, kWrittenCheckpoint };

// The `step` of an AskKeys record that asks for the keys themselves, and not for their values.
inline constexpr int64_t kCodesColumn = -1;

// The `index` of a State record. Frozen tensors are the same on all trainers, and travel once.
enum StatePart : int32_t { kOwnState, kFrozenState };

// The `index` of an Open record.
enum SampleCount : int32_t { kCountedSamples, kUncountedSamples };

// The `index` of a Ping record. No step times out while a checkpoint holds it up.
enum PingState : int32_t { kNotSaving, kSaving };

// The `index` of a Reduced record.
enum ReductionResult : int32_t { kOthersAreStepping, kReducedAll };

struct Header {
  Kind kind = Kind::kPing;
  int32_t index = 0;
  int64_t step = 0;
  int64_t offset = 0;
  int64_t size = 0;
  int64_t payload_bytes = 0;
};
static_assert(sizeof(Header) == 40 && std::endian::native == std::endian::little);

// Dense values travel in records of at most this size, so that the receiver can start on the first.
inline constexpr int64_t kChunkBytes = int64_t{1} << 20;
inline constexpr int64_t kMaxRangeBytes = int64_t{4} << 20;
inline constexpr int64_t kMaxKeyBytes = int64_t{1} << 30;
inline constexpr int64_t kMaxReducedValues = int64_t{1} << 16;
inline constexpr int64_t kMaxPurposeBytes = 256;
inline constexpr int64_t kMaxSamples = int64_t{1} << 40;

using Bytes = std::span<const std::byte>;

inline int64_t ToField(double value) { return std::bit_cast<int64_t>(value); }
inline double FromField(int64_t field) { return std::bit_cast<double>(field); }
inline Bytes BytesOf(absl::string_view text) {
  return std::as_bytes(std::span(text.data(), text.size()));
}
// Payloads are received into memory that is aligned for any of our types.
template <typename T>
std::span<const T> ItemsOf(Bytes payload) {
  return {reinterpret_cast<const T*>(payload.data()), payload.size() / sizeof(T)};
}

}  // namespace blockmap::protocol

// A connection to or from a read-only pserver. Its calls block, and come from one thread.
#pragma once

#include <google/protobuf/message_lite.h>
#include <sys/types.h>

#include <chrono>
#include <memory>
#include <optional>
#include <span>

#include "runtime/transport/access.h"
#include "runtime/transport/stream.h"

namespace blockmap::serving {

// Of the ids of one request, and of the rows of its reply.
inline constexpr int64_t kMaxPayloadBytes = int64_t{64} << 20;

// A frame is two sizes, a message and a payload. A failure of the connection is kUnavailable.
class Channel {
 public:
  using Timeout = std::optional<std::chrono::milliseconds>;

  // One attempt. A refusal is kInvalidArgument.
  static absl::StatusOr<std::unique_ptr<Channel>> Dial(const std::string& endpoint,
                                                       const transport::Access& access,
                                                       std::chrono::milliseconds timeout);

  // A peer may be silent for `timeout` within a frame.
  Channel(std::unique_ptr<transport::Stream> stream, std::chrono::milliseconds timeout);
  ~Channel();

  const transport::Stream& stream() const { return *stream_; }
  // A forked child must make a connection of its own.
  bool is_inherited() const;

  absl::Status Send(const google::protobuf::MessageLite& message, wire::Bytes payload = {});
  // Waits up to `wait` for a frame to begin. Returns the size of its payload, which is read next.
  absl::StatusOr<int64_t> Receive(google::protobuf::MessageLite& message, int64_t max_message_bytes,
                                  Timeout wait);
  absl::Status ReadPayload(std::span<std::byte> payload) { return Read(payload, timeout_); }

 private:
  absl::Status Read(std::span<std::byte> room, Timeout wait);
  absl::Status Await(short event, Timeout wait) const;

  std::unique_ptr<transport::Stream> stream_;
  const std::chrono::milliseconds timeout_;
  const pid_t process_;
};

}  // namespace blockmap::serving

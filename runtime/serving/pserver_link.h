// The calling end of a connection to a read-only pserver. It dials when it has no connection.
#pragma once

#include "proto/wire.pb.h"
#include "runtime/serving/channel.h"

namespace blockmap::serving {

// Errors name the pserver. After a kUnavailable one, another try may succeed.
class PserverLink {
 public:
  PserverLink(std::string endpoint, transport::Access access, std::chrono::milliseconds timeout)
      : endpoint_(std::move(endpoint)), access_(std::move(access)), timeout_(timeout) {}

  bool is_connected() const { return channel_ != nullptr && !channel_->is_inherited(); }
  void HangUp() { channel_.reset(); }

  absl::Status Send(const wire::ServingRequest& request, wire::Bytes payload = {});
  // `payload` must have the size of the reply's. With `is_patient` it waits for any time.
  absl::StatusOr<wire::ServingReply> Receive(std::span<std::byte> payload = {},
                                             bool is_patient = false);
  absl::StatusOr<wire::ServingReply> Ask(const wire::ServingRequest& request,
                                         bool is_patient = false);

 private:
  absl::Status Naming(const absl::Status& status) const;
  absl::Status HangUpUnlessOk(const absl::Status& status);

  std::string endpoint_;
  transport::Access access_;
  std::chrono::milliseconds timeout_;
  std::unique_ptr<Channel> channel_;
};

}  // namespace blockmap::serving

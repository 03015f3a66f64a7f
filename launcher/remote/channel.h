// Messages between a supervisor and an agent. No call but Wait waits.
#pragma once

#include <google/protobuf/message_lite.h>
#include <openssl/types.h>
#include <poll.h>

#include <chrono>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/files.h"

namespace blockmap::launcher {

// Opening one makes this process ignore SIGPIPE.
class Channel {
 public:
  enum class Side { kCaller, kCallee };

  // What arrives before the other end's first message is skipped: a login script may print.
  static Channel OnDescriptors(FileDescriptor in, FileDescriptor out);
  // Both ends must have the same file of `blockmap credentials`.
  static absl::StatusOr<Channel> OverTls(FileDescriptor socket,
                                         const std::filesystem::path& credentials, Side side);

  void Send(const google::protobuf::MessageLite& message);
  // Also sends what is left to send. Returns false if no message has come.
  bool Receive(google::protobuf::MessageLite& message);
  // For after Receive has returned false.
  void Wait(std::chrono::milliseconds most) const;
  std::vector<pollfd> awaited() const;

  // Messages may still be received after it has closed.
  bool is_open() const { return is_open_; }
  size_t unsent_bytes() const { return unsent_.size() - sent_; }

 private:
  using Stream = std::shared_ptr<BIO>;

  Channel(Stream in, Stream out);
  void Flush();
  bool ReadMore();
  bool TakeMessage(google::protobuf::MessageLite& message);

  Stream in_;
  Stream out_;
  std::string unsent_;
  size_t sent_ = 0;
  std::string received_;
  bool has_begun_ = false;
  bool wants_room_ = false;
  bool is_open_ = true;
};

}  // namespace blockmap::launcher

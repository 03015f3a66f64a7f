// Messages between a supervisor and an agent. No call but Wait waits.
#pragma once

#include <google/protobuf/message_lite.h>
#include <poll.h>

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "base/files.h"
#include "runtime/transport/stream.h"

namespace blockmap::launcher {

class Channel {
 public:
  explicit Channel(std::unique_ptr<transport::Stream> connection);
  // Over the two pipes of ssh. This makes the process ignore SIGPIPE.
  Channel(FileDescriptor in, FileDescriptor out);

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
  transport::Stream::Result Read(std::span<std::byte> room);
  transport::Stream::Result Write(wire::Bytes bytes);
  void Flush();
  bool ReadMore();
  bool TakeMessage(google::protobuf::MessageLite& message);

  // Either the connection, or the pipes.
  std::unique_ptr<transport::Stream> connection_;
  FileDescriptor in_{-1};
  FileDescriptor out_{-1};

  std::string unsent_;
  size_t sent_ = 0;
  std::string received_;
  bool has_begun_ = false;
  bool wants_room_ = false;
  bool is_open_ = true;
};

}  // namespace blockmap::launcher

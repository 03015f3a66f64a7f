// Control messages, and the way to send one without knowing where its receiver runs.
#pragma once

#include <google/protobuf/arena.h>

#include <array>
#include <string>

#include "absl/status/status.h"
#include "base/blame.h"
#include "proto/wire.pb.h"
#include "runtime/wire/frame.h"

namespace blockmap::wire {

// A Control that lives on the stack, so that a steady step allocates nothing.
class Message {
 public:
  Message();
  Message(const Message&) = delete;
  Message& operator=(const Message&) = delete;

  Control& operator*() const { return *control_; }
  Control* operator->() const { return control_; }

  bool Parse(Bytes bytes) const;

 private:
  alignas(8) std::array<char, 4096> block_;
  google::protobuf::Arena arena_;
  Control* const control_;
};

// Messages arrive in the order in which they are sent, and never within the call.
class Channel {
 public:
  virtual ~Channel() = default;
  virtual void Send(const Control& message) = 0;
};

// The receiver of a last message closes the connection, since only it knows that it has arrived.
bool IsLast(const Control& message);

// What a handler returns for something that its peer should not have sent.
absl::Status Unexpected(const Control& message);
absl::Status Unexpected(const Header& header);

// For verbose logs.
std::string Describe(const Control& message);
std::string Describe(const Header& header);

void Encode(ProcessId process, Process& out);
ProcessId Decode(const Process& process);
void Encode(const absl::Status& status, Result& out);
absl::Status Decode(const Result& result);

}  // namespace blockmap::wire

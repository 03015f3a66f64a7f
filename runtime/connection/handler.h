// What a process does with its peers' frames: the part that differs between trainers and pservers.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "runtime/connection/connection.h"

namespace blockmap::connection {

// Work that would hold up the other events, such as copying or updating. It is taken within an
// event, runs on any thread between events, and then finishes within another event.
class Task {
 public:
  virtual ~Task() = default;

  // It must touch nothing that events change.
  virtual void Run() = 0;
  // It may destroy the task.
  virtual void Finish() = 0;
  // Whether it may take so long that a thread with links to serve should not run it.
  virtual bool is_long() const = 0;
};

// A control frame.
struct Envelope {
  const wire::Control& message;
  wire::RequestId request = 0;
  wire::SharedBuffer attachment;  // Null if it has none.
};

// A failure that a method returns is the peer's fault. It ends the job only if that is a member.
class Handler {
 public:
  virtual ~Handler() = default;

  virtual void OnOpened(Connection& /*connection*/) {}
  virtual void OnDialFailed(int /*line*/, const std::string& /*reason*/) {}
  // The host has answered that no process has the port. The dialing goes on.
  virtual void OnNobodyListens(int /*line*/) {}
  // The connection may no longer be used. Its peer has left, or was never a member.
  virtual void OnGone(Connection& /*connection*/) {}
  // Whether the job goes on if this member dies or is cut off.
  virtual bool CanLose(const Connection& /*connection*/) const { return false; }
  // Follows the OnGone of such a member.
  virtual void OnLost(const Connection& /*connection*/, const std::string& /*why*/) {}

  // For a message with an attachment: the most bytes that it may have.
  virtual absl::StatusOr<int64_t> AdmitAttachment(Connection& /*connection*/,
                                                  const Envelope& /*envelope*/) {
    return 0;
  }
  virtual absl::Status OnControl(Connection& connection, const Envelope& envelope) = 0;

  // Says where a data frame's payload goes. Several dense frames may be placed before the first of
  // them gets its OnData.
  virtual absl::StatusOr<wire::Destination> PlaceData(Connection& /*connection*/,
                                                      const wire::Header& header) {
    return wire::Unexpected(header);
  }
  virtual absl::Status OnData(Connection& /*connection*/, const wire::Header& header) {
    return wire::Unexpected(header);
  }

  virtual void FillPing(const Connection& /*connection*/, wire::Ping& /*ping*/) const {}
  virtual void OnTick() = 0;
  // Follows every event, and does what that has made possible.
  virtual void Advance() {}
  // Null if none can start now.
  virtual Task* TakeTask() { return nullptr; }
};

}  // namespace blockmap::connection

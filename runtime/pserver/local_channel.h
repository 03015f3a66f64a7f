// Carries messages between a server and the coordinator of its own process. They are written and
// parsed as on a link, so neither can tell that the other is near.
#pragma once

#include <string>

#include "absl/functional/function_ref.h"
#include "runtime/wire/message.h"

namespace blockmap::pserver {

class LocalChannel final : public wire::Channel {
 public:
  // `receiver` names it in verbose logs.
  explicit LocalChannel(const char* receiver) : receiver_(receiver) {}

  void Send(const wire::Control& message) override;
  bool empty() const { return queue_.empty(); }
  // Passes on all messages, also those that `receive` sends meanwhile.
  void Deliver(absl::FunctionRef<void(const wire::Control& message)> receive);

 private:
  const char* const receiver_;
  std::string queue_;  // Each message follows its size.
};

}  // namespace blockmap::pserver

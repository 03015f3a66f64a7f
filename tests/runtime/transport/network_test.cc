#include "runtime/transport/network.h"

#include <gmock/gmock.h>

namespace blockmap::transport {
namespace {

class ShortOfMemory final : public connection::Handler {
 public:
  absl::Status OnControl(connection::Connection& /*connection*/,
                         const connection::Envelope& /*envelope*/) override {
    return absl::OkStatus();
  }
  void OnTick() override { throw std::bad_alloc(); }
};

TEST(Network, RunningOutOfMemoryOnItsThreadsFailsTheJobAndNotTheProcess) {
  ShortOfMemory handler;
  SilentReporter reporter;
  connection::Node node({}, handler, reporter);
  Network::Start(node, {}).value()->WaitUntil([&] { return node.is_over(); });
  EXPECT_EQ(node.outcome(), absl::ResourceExhaustedError("out of memory"));
}

}  // namespace
}  // namespace blockmap::transport

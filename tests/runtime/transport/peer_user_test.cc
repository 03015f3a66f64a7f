#include "runtime/transport/peer_user.h"

#include <gtest/gtest.h>
#include <sys/fsuid.h>
#include <sys/socket.h>
#include <unistd.h>

#include <optional>

#include "base/log.h"
#include "base/status.h"
#include "launcher/job/ports.h"

namespace blockmap::test {
namespace {

using transport::FindPeerUser;
using transport::PeerUser;

// A socket belongs to the user that its thread had when it made or accepted it.
struct SocketPair {
  SocketPair(const launcher::ReservedPorts& port, uid_t calling_user, uid_t called_user) {
    PCHECK(listen(port.sockets[0].get(), 1) == 0);
    const launcher::Addresses callee_address = launcher::LookUp(port.endpoints[0]).value();
    setfsuid(calling_user);
    caller.emplace(socket(callee_address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    CHECK(connect(caller->get(), callee_address->ai_addr, callee_address->ai_addrlen) == 0);
    setfsuid(called_user);
    callee.emplace(accept4(port.sockets[0].get(), nullptr, nullptr, SOCK_CLOEXEC));
    setfsuid(geteuid());
  }

  std::optional<FileDescriptor> caller;
  std::optional<FileDescriptor> callee;
};

class PeerUsers : public ::testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    if (!port_.ok()) GTEST_SKIP() << port_.status();
  }

  const absl::StatusOr<launcher::ReservedPorts> port_ = launcher::ReserveFreePorts(1, GetParam());
  const uid_t own_ = geteuid();
};

TEST_P(PeerUsers, AreKnownOnlyWhileTheyHoldTheirEnd) {
  SocketPair pair(*port_, own_, own_);
  EXPECT_TRUE(transport::IsPeerOnLoopback(pair.caller->get()));
  EXPECT_EQ(FindPeerUser(pair.caller->get()).value(), PeerUser::kOwn);
  EXPECT_EQ(FindPeerUser(pair.callee->get()).value(), PeerUser::kOwn);
  // Neither the closed socket, which is shown as root's, nor the listener may pass for the peer.
  pair.callee.reset();
  EXPECT_EQ(FindPeerUser(pair.caller->get()).value(), PeerUser::kUnknown);
}

TEST_P(PeerUsers, OfAnotherAccountAreFoundAtEitherEnd) {
  if (own_ != 0) GTEST_SKIP() << "only root can be another user";
  const SocketPair called_by_other(*port_, 65534, own_);
  EXPECT_EQ(FindPeerUser(called_by_other.callee->get()).value(), PeerUser::kOther);
  EXPECT_EQ(FindPeerUser(called_by_other.caller->get()).value(), PeerUser::kOwn);
  const SocketPair taken_by_other(*port_, own_, 65534);
  EXPECT_EQ(FindPeerUser(taken_by_other.caller->get()).value(), PeerUser::kOther);
}

INSTANTIATE_TEST_SUITE_P(Loopback, PeerUsers, ::testing::Values("127.0.0.1", "127.0.0.2", "::1"));

}  // namespace
}  // namespace blockmap::test

#include "launcher/remote/rendezvous.h"

#include <fcntl.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <cerrno>
#include <fstream>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_join.h"
#include "base/open_files.h"
#include "base/output_paths.h"
#include "base/status.h"
#include "base/text.h"
#include "launcher/job/duration.h"
#include "launcher/job/ports.h"
#include "launcher/process/child.h"
#include "launcher/process/signal_watch.h"
#include "launcher/remote/agent.h"
#include "launcher/remote/node_resources.h"
#include "runtime/transport/credentials.h"

namespace blockmap::launcher {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

// The first has rank 0's identity, and then a line for each endpoint at which it may be reached.
fs::path AddressFile(const Rendezvous& rendezvous) {
  return rendezvous.folder / (".rendezvous-" + rendezvous.task.job);
}
fs::path KeyFile(const Rendezvous& rendezvous) { return AddressFile(rendezvous) += ".pem"; }

// A machine that has died closes no connection. This notices within half a minute.
void Tune(int socket) {
  const auto set = [&](int level, int option, int value) {
    setsockopt(socket, level, option, &value, sizeof value);
  };
  set(IPPROTO_TCP, TCP_NODELAY, 1);
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, 10);
  set(IPPROTO_TCP, TCP_KEEPINTVL, 5);
  set(IPPROTO_TCP, TCP_KEEPCNT, 4);
}

absl::StatusOr<ReservedPorts> ListenAndTell(const Rendezvous& rendezvous) {
  std::string bound = kLoopback;
  std::vector<std::string> hosts = {kLoopback};
  if (!rendezvous.interface.empty()) {
    hosts = AddressesOfInterface(rendezvous.interface);
    if (hosts.empty()) {
      return BadInput("no interface ", Quote(rendezvous.interface), " is up and has an address");
    }
    hosts = {bound = hosts.front()};
  } else if (!rendezvous.task.is_on_one_machine) {
    bound = kEveryInterface;
    hosts.push_back(HostName());
    for (const std::string& address : AddressesOfInterface("")) hosts.push_back(address);
  }
  ASSIGN_OR_RETURN(ReservedPorts port, ReserveFreePorts(1, bound));
  const int listener = port.sockets[0].get();
  if (listen(listener, SOMAXCONN) != 0 || fcntl(listener, F_SETFL, O_NONBLOCK) != 0) {
    return FileError("listen on", port.endpoints[0], errno);
  }
  std::string text = MachineIdentity() + "\n";
  for (const std::string& host : hosts) {
    absl::StrAppend(&text, JoinEndpoint({host, OwnEndOf(listener).port}), "\n");
  }
  std::error_code absent;
  fs::remove(KeyFile(rendezvous), absent);
  RETURN_IF_ERROR(transport::CreateCredentials(KeyFile(rendezvous)));
  RETURN_IF_ERROR(WriteFile(AddressFile(rendezvous), text));
  return port;
}

std::optional<FileDescriptor> Connect(const std::string& endpoint) {
  const absl::StatusOr<Addresses> addresses = LookUp(endpoint);
  if (!addresses.ok()) return std::nullopt;
  for (const addrinfo* each = addresses->get(); each != nullptr; each = each->ai_next) {
    FileDescriptor connection(socket(each->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    const timeval patience = {.tv_sec = 3};
    setsockopt(connection.get(), SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
    if (connect(connection.get(), each->ai_addr, each->ai_addrlen) == 0) return connection;
  }
  return std::nullopt;
}

// Loopback is for a task on rank 0's machine, or for a job that has no other.
std::vector<std::string> EndpointsToTry(const Rendezvous& rendezvous) {
  // Opening a folder makes NFS forget that a name in it was missing.
  fs::path folder;
  for (const fs::path& name : fs::absolute(rendezvous.folder)) {
    const FileDescriptor opened(open((folder /= name).c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  }
  std::ifstream file(AddressFile(rendezvous));
  std::string identity;
  std::getline(file, identity);
  const bool is_near = identity == MachineIdentity() || rendezvous.task.is_on_one_machine;
  std::vector<std::string> endpoints;
  for (std::string line; std::getline(file, line) && !file.eof();) {
    if (is_near || !NamesLoopback(SplitEndpoint(line).host)) endpoints.push_back(line);
  }
  return endpoints;
}

}  // namespace

absl::StatusOr<Cluster> GatherTasks(const Rendezvous& rendezvous) {
  AllowFilesForAJob();
  const absl::Cleanup remove_files = [&] {
    std::error_code absent;
    for (const fs::path& file : {AddressFile(rendezvous), KeyFile(rendezvous)})
      fs::remove(file, absent);
  };
  ASSIGN_OR_RETURN(const ReservedPorts port, ListenAndTell(rendezvous));
  Cluster cluster(rendezvous.task.tasks);
  std::vector<std::shared_ptr<RemoteHost>> callers;
  const auto take_seat = [&](const std::shared_ptr<RemoteHost>& caller) {
    caller->ReceiveReports();
    if (const int rank = caller->rank().value_or(0); rank > 0 && rank < std::ssize(cluster)) {
      cluster[rank] = {.name = absl::StrCat("task ", rank), .remote = caller};
    }
    return caller->rank().has_value() || !caller->loss().empty();
  };
  for (const Clock::time_point deadline = Clock::now() + rendezvous.timeout;;) {
    for (int socket = 0;
         (socket = accept4(port.sockets[0].get(), nullptr, nullptr, SOCK_CLOEXEC)) >= 0;) {
      Tune(socket);
      ASSIGN_OR_RETURN(
          Channel channel,
          Channel::OverTls(FileDescriptor(socket), KeyFile(rendezvous), Channel::Side::kCallee));
      callers.push_back(std::make_shared<RemoteHost>(
          std::move(channel), [] { return "the connection to its task was closed"; }));
    }
    RETURN_IF_ERROR(CheckCanOpenFiles(2));
    std::erase_if(callers, take_seat);
    std::vector<int> absent;
    for (int rank = 1; rank < std::ssize(cluster); ++rank) {
      if (cluster[rank].remote == nullptr) absent.push_back(rank);
    }
    if (absent.empty()) return cluster;
    if (SignalWatch::Interruption() != 0) return absl::CancelledError("interrupted");
    if (Clock::now() > deadline) {
      return absl::DeadlineExceededError(absl::StrCat(
          absent.size() == 1 ? "task " : "tasks ", IndexRanges(absent),
          " did not reach task 0 within ", DurationText(rendezvous.timeout),
          "; every task must run `blockmap launch`, and see ", Quote(rendezvous.folder.string())));
    }
    std::this_thread::sleep_for(10ms);
  }
}

absl::StatusOr<int> ServeRankZero(const Rendezvous& rendezvous) {
  // If rank 0 cannot, the others should not wait for it.
  RETURN_IF_ERROR(CheckCanWriteFolder(rendezvous.folder));
  std::vector<std::string> endpoints;
  for (const Clock::time_point deadline = Clock::now() + rendezvous.timeout;
       Clock::now() < deadline; std::this_thread::sleep_for(50ms)) {
    endpoints = EndpointsToTry(rendezvous);
    for (const std::string& endpoint : endpoints) {
      std::optional<FileDescriptor> socket = Connect(endpoint);
      if (!socket) continue;
      Tune(socket->get());
      const AgentOptions options = {.rank = rendezvous.task.rank,
                                    .address = OwnEndOf(socket->get()).host,
                                    .supervisor_address = FarEndOf(socket->get()).host,
                                    .ignores_signals = true};
      ASSIGN_OR_RETURN(Channel channel, Channel::OverTls(std::move(*socket), KeyFile(rendezvous),
                                                         Channel::Side::kCaller));
      return RunAgent(channel, options);
    }
  }
  return absl::DeadlineExceededError(
      endpoints.empty()
          ? absl::StrCat("task 0 left no address in ", Quote(rendezvous.folder.string()),
                         "; all tasks must share --log-dir")
          : absl::StrCat("cannot reach task 0 at ", absl::StrJoin(endpoints, " or "),
                         "; name the network to use with --interface"));
}

}  // namespace blockmap::launcher

#include "launcher/remote/rendezvous.h"

#include <fcntl.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <fstream>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_join.h"
#include "base/open_files.h"
#include "base/output_paths.h"
#include "base/status.h"
#include "base/text.h"
#include "launcher/job/addresses.h"
#include "launcher/job/duration.h"
#include "launcher/process/child.h"
#include "launcher/process/signal_watch.h"
#include "launcher/remote/agent.h"
#include "launcher/remote/node_resources.h"
#include "runtime/transport/credentials.h"
#include "runtime/transport/tcp_caller.h"
#include "runtime/transport/tcp_listener.h"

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

// A machine that has died closes no connection. On an idle one, this notices within half a minute.
void KeepAlive(int socket) {
  const auto set = [&](int level, int option, int value) {
    setsockopt(socket, level, option, &value, sizeof value);
  };
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, 10);
  set(IPPROTO_TCP, TCP_KEEPINTVL, 5);
  set(IPPROTO_TCP, TCP_KEEPCNT, 4);
}

absl::StatusOr<transport::Access> AccessOf(const Rendezvous& rendezvous) {
  return transport::Access::Of({.credentials = KeyFile(rendezvous)});
}

absl::StatusOr<std::vector<FileDescriptor>> ListenAndTell(const Rendezvous& rendezvous) {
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
  ASSIGN_OR_RETURN(std::vector<FileDescriptor> listeners,
                   transport::ListenOnTcp(JoinEndpoint({bound, "0"})));
  std::string text = MachineIdentity() + "\n";
  for (const std::string& host : hosts) {
    absl::StrAppend(&text, JoinEndpoint({host, OwnEndOf(listeners[0].get()).port}), "\n");
  }
  std::error_code absent;
  fs::remove(KeyFile(rendezvous), absent);
  RETURN_IF_ERROR(transport::CreateCredentials(KeyFile(rendezvous)));
  RETURN_IF_ERROR(WriteFile(AddressFile(rendezvous), text));
  return listeners;
}

transport::CallResult CallRankZero(const Rendezvous& rendezvous, const std::string& endpoint) {
  // What an earlier run has left may be replaced at any moment.
  const absl::StatusOr<transport::Access> access = AccessOf(rendezvous);
  if (!access.ok()) return {.text = std::string(access.status().message())};
  transport::EventLoop loop;
  transport::CallResult result;
  transport::MakeCall(loop, {endpoint, *access, transport::Service::kLaunch, 3s},
                      [&](transport::CallResult answer) { result = std::move(answer); });
  loop.run();
  return result;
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
  ASSIGN_OR_RETURN(std::vector<FileDescriptor> listeners, ListenAndTell(rendezvous));
  ASSIGN_OR_RETURN(const transport::Access access, AccessOf(rendezvous));
  Cluster cluster(rendezvous.task.tasks);
  std::vector<std::shared_ptr<RemoteHost>> callers;
  const auto place = [&](const std::shared_ptr<RemoteHost>& caller) {
    caller->ReceiveReports();
    if (const int rank = caller->rank().value_or(0); rank > 0 && rank < std::ssize(cluster)) {
      cluster[rank] = {.name = absl::StrCat("task ", rank), .remote = caller};
    }
    return caller->rank().has_value() || !caller->loss().empty();
  };
  const auto greet = [&](std::unique_ptr<transport::Stream> connection) {
    KeepAlive(connection->socket());
    callers.push_back(std::make_shared<RemoteHost>(
        Channel(std::move(connection)), [] { return "the connection to its task was closed"; }));
  };
  transport::Reception reception = {
      .access = access, .service = transport::Service::kLaunch, .on_accepted = greet};
  reception.lobby.Expect(rendezvous.task.tasks);
  transport::EventLoop loop;
  for (FileDescriptor& listener : listeners) {
    transport::AcceptCallers(loop, std::move(listener), [&](FileDescriptor socket) {
      transport::ReceiveCaller(loop, std::move(socket), reception);
    });
  }
  for (const Clock::time_point deadline = Clock::now() + rendezvous.timeout;; loop.run_for(10ms)) {
    RETURN_IF_ERROR(CheckCanOpenFiles(2));
    std::erase_if(callers, place);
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
  }
}

absl::StatusOr<int> ServeRankZero(const Rendezvous& rendezvous) {
  // If rank 0 cannot, the others should not wait for it.
  RETURN_IF_ERROR(CheckCanWriteFolder(rendezvous.folder));
  std::vector<std::string> endpoints;
  std::string why;
  for (const Clock::time_point deadline = Clock::now() + rendezvous.timeout;
       Clock::now() < deadline; std::this_thread::sleep_for(50ms)) {
    endpoints = EndpointsToTry(rendezvous);
    for (const std::string& endpoint : endpoints) {
      transport::CallResult call = CallRankZero(rendezvous, endpoint);
      why = call.text;
      if (call.stream == nullptr) continue;
      const int socket = call.stream->socket();
      KeepAlive(socket);
      const AgentOptions options = {.rank = rendezvous.task.rank,
                                    .address = OwnEndOf(socket).host,
                                    .supervisor_address = FarEndOf(socket).host,
                                    .ignores_signals = true};
      Channel channel(std::move(call.stream));
      return RunAgent(channel, options);
    }
  }
  return absl::DeadlineExceededError(
      endpoints.empty()
          ? absl::StrCat("task 0 left no address in ", Quote(rendezvous.folder.string()),
                         "; all tasks must share --log-dir")
          : absl::StrCat("cannot reach task 0 at ", absl::StrJoin(endpoints, " or "), " (", why,
                         "); name the network to use with --interface"));
}

}  // namespace blockmap::launcher

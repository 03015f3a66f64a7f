#include "runtime/transport/network.h"

#include <limits>

#include "base/open_files.h"
#include "base/status.h"
#include "runtime/transport/dialer.h"
#include "runtime/transport/tcp.h"
#include "runtime/transport/tcp_listener.h"

namespace blockmap::transport {
namespace {

// For looking up a name, and for the first socket.
constexpr int kSpareFilesToStart = 4;
// The socket and the peer's memory, and for a moment the TCP connection that led to them.
constexpr int kFilesOfLocalLink = 3;
// For listening, for `status`, and for the files of a checkpoint.
constexpr int kSpareFilesOfListener = 16;
constexpr std::chrono::seconds kFileCheckPeriod(1);

}  // namespace

struct Network::Parts {
  Parts(connection::Node& node, const NetworkOptions& given, const Access& access)
      : options(given),
        reception{.access = access, .service = given.service, .jobs = given.jobs},
        threads(given.io_threads, given.is_pserver,
                [this](const absl::Status& failure) {
                  dispatcher.Call([&] { dispatcher.node().Fail(failure); });
                }),
        dispatcher(node, threads),
        links(dispatcher, threads),
        dialer({access, given.service, given.memory, !given.is_pserver, given.job}, dispatcher,
               threads, links) {}

  void Tick() {
    ticker.expires_after(dispatcher.node().tick_period());
    ticker.async_wait([this](const std::error_code&) { Tick(); });
    dispatcher.Call([] {});
  }

  // Listen has found room for the job, so it may be strangers that have used up the files. They
  // must not be able to end it.
  void WatchFiles() {
    if (const absl::Status has_files = CheckCanOpenFiles(1); !has_files.ok()) {
      dispatcher.Call([&] {
        dispatcher.node().NoteObstacle(
            absl::StrCat("no caller can be let in: ", has_files.message()));
      });
    }
    file_checker.expires_after(kFileCheckPeriod);
    file_checker.async_wait([this](const std::error_code&) { WatchFiles(); });
  }

  absl::Status AcceptLocalCallers() {
    ASSIGN_OR_RETURN(LocalListener listener, ListenLocally());
    reception.local_name = listener.name;
    const auto open = [this](std::unique_ptr<Stream> stream, LocalPeer peer) {
      if (stream != nullptr) links.Open(std::move(stream), std::move(peer), std::nullopt);
    };
    AcceptCallers(threads.io(0), std::move(listener.socket), [this, open](FileDescriptor socket) {
      ExchangeMemory(threads.NextIo(), std::move(socket), options.memory, open);
    });
    return absl::OkStatus();
  }

  const NetworkOptions options;
  Reception reception;
  Threads threads;
  Dispatcher dispatcher;
  LinkTable links;
  Dialer dialer;
  asio::steady_timer ticker{threads.io(0)};
  asio::steady_timer file_checker{threads.io(0)};
};

Network::Network(std::unique_ptr<Parts> parts) : parts_(std::move(parts)) {}

Network::~Network() { parts_->threads.Join(); }

absl::StatusOr<std::unique_ptr<Network>> Network::Start(connection::Node& node,
                                                        const NetworkOptions& options) {
  ASSIGN_OR_RETURN(const Access access, Access::Of(node.options()));
  // The usual soft limit is 1,024, which a few hundred peers use up.
  RaiseOpenFileLimit(std::numeric_limits<uint64_t>::max());
  RETURN_IF_ERROR(
      CheckCanOpenFiles(options.io_threads * Threads::kFilesOfThread + kSpareFilesToStart));
  auto parts = std::make_unique<Parts>(node, options, access);
  node.set_dialing(std::bind_front(&Dialer::Dial, &parts->dialer),
                   std::bind_front(&Dialer::Redial, &parts->dialer));
  asio::post(parts->threads.io(0), [parts = parts.get()] { parts->Tick(); });
  return std::unique_ptr<Network>(new Network(std::move(parts)));
}

absl::Status Network::Listen(const std::string& endpoint, int64_t peers) {
  Parts* const parts = parts_.get();
  const bool shares_memory = parts->options.memory >= 0;
  // Only on loopback are the peers known to be local. Elsewhere most have one TCP connection.
  const int files_of_peer = shares_memory && IsLoopback(endpoint) ? kFilesOfLocalLink : 1;
  RETURN_IF_ERROR(CheckCanOpenFiles(peers * files_of_peer + kSpareFilesOfListener));
  ASSIGN_OR_RETURN(std::vector<FileDescriptor> listeners, ListenOnTcp(endpoint));
  if (shares_memory) RETURN_IF_ERROR(parts->AcceptLocalCallers());
  parts->reception.lobby.Expect(peers);
  parts->reception.on_accepted = [parts](std::unique_ptr<Stream> stream) {
    parts->links.Open(std::move(stream), {}, std::nullopt);
  };
  for (FileDescriptor& listener : listeners) {
    AcceptCallers(parts->threads.io(0), std::move(listener), [parts](FileDescriptor socket) {
      ReceiveCaller(parts->threads.NextIo(), std::move(socket), parts->reception);
    });
  }
  asio::post(parts->threads.io(0), [parts] { parts->WatchFiles(); });
  return absl::OkStatus();
}

void Network::Dial(int pserver, const std::string& endpoint, bool is_patient) {
  Call([&] { parts_->dispatcher.node().Dial(pserver, endpoint, is_patient); });
}

void Network::HangUpOn(pid_t process) {
  Call([&] { parts_->links.HangUpOn(process); });
}

void Network::Call(absl::FunctionRef<void()> event) { parts_->dispatcher.Call(event); }

void Network::CallBriefly(absl::FunctionRef<void()> call) { parts_->dispatcher.CallBriefly(call); }

void Network::WaitUntil(absl::FunctionRef<bool()> condition) {
  parts_->dispatcher.WaitFor(std::nullopt, condition);
}

bool Network::WaitFor(std::chrono::milliseconds timeout, absl::FunctionRef<bool()> condition) {
  return parts_->dispatcher.WaitFor(timeout, condition);
}

const std::vector<int>& Network::planless() const { return parts_->dialer.planless(); }

}  // namespace blockmap::transport

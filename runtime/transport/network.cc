#include "runtime/transport/network.h"

#include <limits>

#include "base/open_files.h"
#include "base/status.h"

namespace blockmap::transport {
namespace {

// gRPC aborts the process if it cannot open what it polls with.
constexpr int kFilesToStart = 12;
// The socket and the peer's memory, and for a moment the TCP connection that led to them.
constexpr int kFilesOfLocalLink = 3;
// For listening, for `status`, and for the files of a checkpoint.
constexpr int kSpareFilesOfListener = 16;
constexpr std::chrono::seconds kFileCheckPeriod(1);

}  // namespace

absl::StatusOr<std::unique_ptr<Network>> Network::Start(protocol::Machine& machine, int memory,
                                                        const JobOptions& job, Service service) {
  std::optional<Credentials> credentials;
  if (const std::filesystem::path path = CredentialsPath(job); !path.empty()) {
    ASSIGN_OR_RETURN(credentials, ReadCredentials(path));
  }
  // The usual soft limit is 1,024, which a few hundred peers use up.
  RaiseOpenFileLimit(std::numeric_limits<uint64_t>::max());
  RETURN_IF_ERROR(CheckCanOpenFiles(kFilesToStart));
  std::unique_ptr<Network> network(new Network);
  Network* const self = network.get();
  self->shares_memory_ = memory >= 0;
  self->hub_ = std::make_shared<Hub>(machine, [self] { self->local_->Wake(); });
  ASSIGN_OR_RETURN(self->local_, LocalLinks::Create(*self->hub_, memory));
  self->grpc_ = std::make_unique<GrpcLinks>(
      self->hub_,
      [self](const std::string& name, int pserver) { return self->local_->Connect(name, pserver); },
      Access{std::move(credentials), job.insecure}, service);
  machine.set_redial([self](int pserver) { self->grpc_->Redial(pserver); });
  self->worker_ = std::thread(&Network::Work, self, machine.tick_period());
  return network;
}

Network::~Network() {
  if (!worker_.joinable()) return;
  stopping_ = true;
  local_->Wake();
  worker_.join();
  hub_->Call([&] {
    hub_->machine().set_redial(nullptr);
    local_->CloseAll();
    grpc_->CloseAll();
  });
  hub_->Call([&] { hub_->Detach(); });
}

absl::Status Network::Listen(const std::string& endpoint, int64_t peers) {
  // Only on loopback are the peers known to be local. Elsewhere most have one TCP connection.
  const int files_of_peer = shares_memory_ && IsLoopback(endpoint) ? kFilesOfLocalLink : 1;
  RETURN_IF_ERROR(CheckCanOpenFiles(peers * files_of_peer + kSpareFilesOfListener));
  is_listening_ = true;
  absl::StatusOr<std::string> local_name;
  hub_->Call([&] { local_name = local_->Listen(); });
  RETURN_IF_ERROR(local_name.status());
  return grpc_->Listen(endpoint, *local_name);
}

void Network::Work(protocol::Duration tick_period) {
  auto next_file_check = std::chrono::steady_clock::now();
  for (bool has_work = false; !stopping_;) {
    local_->Poll(has_work ? protocol::Duration::zero() : tick_period);
    has_work = hub_->CallAndWork([&] { local_->Serve(); });
    if (const auto now = std::chrono::steady_clock::now();
        is_listening_ && now >= next_file_check) {
      next_file_check = now + kFileCheckPeriod;
      WarnIfOutOfFiles();
    }
  }
}

// gRPC does not tell when it cannot accept a caller. Since Listen found room for the job, it may be
// strangers that have used up the files, and they must not be able to end it.
void Network::WarnIfOutOfFiles() {
  const absl::Status has_files = CheckCanOpenFiles(1);
  if (has_files.ok()) return;
  Call([&] {
    hub_->machine().DialStalled(absl::StrCat("no caller can be let in: ", has_files.message()));
  });
}

}  // namespace blockmap::transport

#include "runtime/transport/network.h"

#include <sys/resource.h>

#include "transpiler/base/status.h"

namespace blockmap::transport {
namespace {

// Each peer takes up to three descriptors, and the usual soft limit is 1,024.
void AllowManyFiles() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Network>> Network::Start(protocol::Machine& machine, int memory,
                                                        const JobOptions& job, Service service) {
  std::optional<Credentials> credentials;
  if (const std::filesystem::path path = CredentialsPath(job); !path.empty()) {
    ASSIGN_OR_RETURN(credentials, ReadCredentials(path));
  }
  AllowManyFiles();
  std::unique_ptr<Network> network(new Network);
  Network* const self = network.get();
  self->hub_ = std::make_shared<Hub>(machine, [self] { self->local_->Wake(); });
  ASSIGN_OR_RETURN(self->local_, LocalLinks::Create(*self->hub_, memory));
  self->grpc_ = std::make_unique<GrpcLinks>(
      self->hub_,
      [self](const std::string& name, int pserver) { return self->local_->Connect(name, pserver); },
      std::move(credentials), service);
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

absl::Status Network::Listen(const std::string& endpoint) {
  absl::StatusOr<std::string> local_name;
  hub_->Call([&] { local_name = local_->Listen(); });
  RETURN_IF_ERROR(local_name.status());
  return grpc_->Listen(endpoint, *local_name);
}

void Network::Work(protocol::Duration tick_period) {
  for (bool has_work = false; !stopping_;) {
    local_->Poll(has_work ? protocol::Duration::zero() : tick_period);
    has_work = hub_->CallAndWork([&] { local_->Serve(); });
  }
}

}  // namespace blockmap::transport

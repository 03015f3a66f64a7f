#include "runtime/transport/grpc_links.h"

#include <grpc/support/log.h>
#include <grpcpp/alarm.h>
#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/health_check_service_interface.h>

#include <algorithm>
#include <future>
#include <thread>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "base/open_files.h"
#include "base/status.h"
#include "base/text.h"
#include "runtime/transport/peer_user.h"

namespace blockmap::transport {
namespace {

constexpr absl::string_view kJobMethod = "/blockmap.Pserver/Records";
constexpr absl::string_view kLobbyMethod = "/blockmap.Pserver/Plan";
constexpr const char* kHasNoPlan = "it waits for trainer 0 to send the plan";
constexpr const char* kNoPlanKey = "blockmap-no-plan";
constexpr const char* kRefusedKey = "blockmap-refused";
constexpr const char* kServesOwnUser =
    "it serves only the user who started it; to share a job, give every process --credentials";
constexpr const char* kCannotSeeCaller =
    "it cannot see which user is calling; give every process --credentials";
constexpr const char* kIsOfOtherUser =
    "another user's process is at that port; choose another port, or to share a job give every "
    "process --credentials";
constexpr const char* kLocalNameKey = "blockmap-local";
constexpr size_t kFrameBytes = size_t{1} << 20;
constexpr size_t kMaxFramePieces = 512;
constexpr int kMaxReceivedFrameBytes = 8 << 20;
constexpr std::chrono::milliseconds kLongestShutdown(500);
constexpr std::chrono::milliseconds kDialPause(25);
constexpr int kHandshakeMilliseconds = 20'000;
// A call that fails at once so many times in a row is worth a warning.
constexpr int kSuspectDials = 40;
// For the socket and for looking up the host, and later for such files as the weights.
constexpr int kFilesToDial = 4;

// For both ends. Left to itself, gRPC widens the window until it buffers a whole gradient a second
// time. This one carries 16 Gbit/s on a link whose round trip takes 2 ms.
constexpr int kWindowBytes = 4 << 20;
constexpr std::array<std::pair<const char*, int>, 3> kFlowArguments = {
    {{GRPC_ARG_HTTP2_BDP_PROBE, 0},
     {GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, kWindowBytes},
     {GRPC_ARG_HTTP2_MAX_FRAME_SIZE, kFrameBytes}}};

// gRPC allocates a buffer for all that it receives. glibc would hand that memory back to the kernel
// and fault it in again in every step, until it has once seen a larger allocation freed.
void LetMallocKeepBuffers() {
  void* volatile large = std::malloc(size_t{4} * kWindowBytes);
  std::free(large);
}

// It would log each stranger's failed handshake.
void SilenceGrpc() {
  if (std::getenv("GRPC_VERBOSITY") == nullptr) gpr_set_log_function([](gpr_log_func_args*) {});
}

std::shared_ptr<grpc::ServerCredentials> ServerCredentials(const std::optional<Credentials>& job) {
  if (!job) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions options(
      GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  options.pem_root_certs = job->certificate;
  options.pem_key_cert_pairs = {{job->key, job->certificate}};
  return grpc::SslServerCredentials(options);
}

std::shared_ptr<grpc::Channel> NewChannel(const std::string& endpoint,
                                          const std::optional<Credentials>& job, bool is_redial) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 500);
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000);
  arguments.SetMaxReceiveMessageSize(kMaxReceivedFrameBytes);
  for (const auto& [name, value] : kFlowArguments) arguments.SetInt(name, value);
  // Despite its name this is how long one attempt may take, and a SYN that was lost is resent ever
  // more slowly.
  if (is_redial) arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, 2000);
  if (job) arguments.SetSslTargetNameOverride(kCertifiedName);
  return grpc::CreateCustomChannel(
      "dns:///" + endpoint,
      job ? grpc::SslCredentials({job->certificate, job->key, job->certificate})
          : grpc::InsecureChannelCredentials(),
      arguments);
}

// "[::1]:6170" for gRPC's "ipv6:%5B::1%5D:6170".
std::string EndpointOf(const std::string& peer) {
  return absl::StrReplaceAll(peer.substr(peer.find(':') + 1), {{"%5B", "["}, {"%5D", "]"}});
}

grpc::Status CheckCaller(const std::string& peer) {
  const absl::StatusOr<PeerUser> user = FindPeerUser(EndpointOf(peer));
  if (!user.ok()) {
    // A caller tries again after UNAVAILABLE, and by then a file may have been closed.
    return {absl::IsResourceExhausted(user.status()) ? grpc::UNAVAILABLE : grpc::PERMISSION_DENIED,
            std::string(user.status().message())};
  }
  if (*user == PeerUser::kOwn) return grpc::Status::OK;
  return {grpc::PERMISSION_DENIED, *user == PeerUser::kOther ? kServesOwnUser : kCannotSeeCaller};
}

// Unavailable if the connection has been closed meanwhile.
absl::Status CheckCallee(const std::string& peer) {
  const std::string endpoint = EndpointOf(peer);
  if (!IsLoopback(endpoint)) return absl::OkStatus();
  ASSIGN_OR_RETURN(const PeerUser user, FindPeerUser(endpoint));
  if (user == PeerUser::kOwn) return absl::OkStatus();
  if (user == PeerUser::kOther) return absl::PermissionDeniedError(kIsOfOtherUser);
  return absl::UnavailableError(
      "no process of this user is seen at that port; if the port is forwarded, give every process "
      "--credentials");
}

struct Dialing {
  int pserver = 0;
  std::shared_ptr<grpc::Channel> channel;
  bool is_patient = true;
  bool is_redial = false;
  int suspect_dials = 0;  // In a row.
};

}  // namespace

// The queue's thread shares it, since that may outlive its owner.
struct GrpcLinks::State {
  void Accept();
  void Serve();

  std::shared_ptr<Hub> hub;
  Shortcut shortcut;
  Access access;
  std::string method;
  std::string local_name;
  grpc::AsyncGenericService service;
  grpc::ServerBuilder builder;
  std::unique_ptr<grpc::ServerCompletionQueue> queue = builder.AddCompletionQueue();
  std::unique_ptr<grpc::Server> server;
  std::thread thread;

  // Guarded by the hub's lock.
  absl::flat_hash_map<Stream*, std::shared_ptr<Stream>> streams;
  absl::flat_hash_map<int, std::string> dialed;
  std::vector<int> planless;
};

class GrpcLinks::Stream final : public HubLink {
 public:
  struct Operation {
    Stream* stream;
    void (Stream::*next)(bool ok);
  };

  explicit Stream(State& state) : state_(state) {}

  static Stream& New(State& state) {
    auto stream = std::make_shared<Stream>(state);
    return *(state.streams[stream.get()] = stream);
  }

  void Accept() {
    callee_ = std::make_unique<Callee>();
    state_.service.RequestCall(&callee_->context, &callee_->call, state_.queue.get(),
                               state_.queue.get(), Then(setup_, &Stream::OnAccepted));
  }

  void Dial(Dialing dialing) {
    caller_ = std::make_unique<Caller>();
    caller_->dialing = std::move(dialing);
    caller_->call = grpc::GenericStub(caller_->dialing.channel)
                        .PrepareCall(&caller_->context, state_.method, state_.queue.get());
    caller_->call->StartCall(Then(setup_, &Stream::OnStarted));
  }

  // May destroy the stream.
  void Complete(const Operation& operation, bool ok) {
    --pending_;
    if (!cancelled_) (this->*operation.next)(ok);
    if (pending_ == 0) state_.streams.erase(this);
  }

  std::string address() const override { return address_; }
  int peer_memory() const override { return -1; }
  bool can_drop() const override { return true; }

  void Close() override {
    if (std::exchange(cancelled_, true)) return;
    if (caller_) caller_->context.TryCancel();
    if (callee_ && !address_.empty()) callee_->context.TryCancel();
    state_.hub->Lose(*this, "its connection was closed");
  }

  void Flush() override {
    if (!is_open() || frame_bytes_ > 0 || outbox.empty()) return;
    slices_.clear();
    for (const protocol::Bytes piece : outbox.Peek(kFrameBytes, kMaxFramePieces)) {
      slices_.emplace_back(piece.data(), piece.size(), grpc::Slice::STATIC_SLICE);
      frame_bytes_ += piece.size();
    }
    const grpc::ByteBuffer frame(slices_.data(), slices_.size());
    // The slices are not copies, so the write may end only when the kernel has their bytes.
    const grpc::WriteOptions options = grpc::WriteOptions().set_write_through();
    void* const tag = Then(writing_, &Stream::OnWritten);
    caller_ ? caller_->call->Write(frame, options, tag) : callee_->call.Write(frame, options, tag);
  }

 private:
  struct Caller {
    Dialing dialing;
    grpc::Alarm pause;
    grpc::ClientContext context;
    std::unique_ptr<grpc::GenericClientAsyncReaderWriter> call;
    grpc::Status status;
  };
  struct Callee {
    grpc::GenericServerContext context;
    grpc::GenericServerAsyncReaderWriter call{&context};
  };

  void* Then(Operation& operation, void (Stream::*next)(bool ok)) {
    ++pending_;
    operation = {this, next};
    return &operation;
  }

  void OnAccepted(bool ok) {
    if (!ok) return;
    state_.Accept();
    address_ = callee_->context.peer();
    if (const grpc::Status refusal =
            state_.access.checks_user() ? CheckCaller(address_) : grpc::Status::OK;
        !refusal.ok()) {
      callee_->context.AddInitialMetadata(kRefusedKey, "1");
      return callee_->call.Finish(refusal, Then(setup_, &Stream::OnRefused));
    }
    if (const std::string& method = callee_->context.method(); method != state_.method) {
      if (method == kJobMethod) callee_->context.AddInitialMetadata(kNoPlanKey, "1");
      return callee_->call.Finish(
          method == kJobMethod ? grpc::Status(grpc::UNAVAILABLE, kHasNoPlan)
                               : grpc::Status(grpc::UNIMPLEMENTED, "this is a blockmap pserver"),
          Then(setup_, &Stream::OnRefused));
    }
    callee_->context.AddInitialMetadata(kLocalNameKey, state_.local_name);
    callee_->call.SendInitialMetadata(Then(setup_, &Stream::OnAnswered));
  }

  void OnRefused(bool /*ok*/) {}

  void OnAnswered(bool ok) { ok ? Open(std::nullopt) : Close(); }

  void OnStarted(bool ok) {
    if (!ok) return OnHeard(false);
    caller_->call->ReadInitialMetadata(Then(setup_, &Stream::OnHeard));
  }

  void OnHeard(bool ok) {
    if (ok) {
      const auto& metadata = caller_->context.GetServerInitialMetadata();
      if (const auto name = metadata.find(kLocalNameKey); name != metadata.end()) {
        const Dialing& dialing = caller_->dialing;
        const bool is_local =
            !dialing.is_redial &&
            state_.shortcut({name->second.begin(), name->second.end()}, dialing.pserver);
        return is_local ? Close() : OpenIfTrusted();
      }
      // Anything else may never end the call. Cancelling replaces its status.
      if (!metadata.contains(kNoPlanKey) && !metadata.contains(kRefusedKey)) {
        caller_->context.TryCancel();
      }
    }
    caller_->call->Finish(&caller_->status, Then(setup_, &Stream::OnDialFailed));
  }

  // A trainer that is short of files fails before it trains. A pserver's may be held by strangers,
  // and a job that runs may yet get its link back, so those only warn.
  bool FailIfOutOfFiles() {
    const absl::Status has_files = CheckCanOpenFiles(kFilesToDial);
    if (has_files.ok()) return false;
    protocol::Machine& machine = state_.hub->machine();
    const bool is_fatal = !caller_->dialing.is_redial && state_.server == nullptr;
    is_fatal ? machine.Fail(has_files) : machine.DialStalled(std::string(has_files.message()));
    return is_fatal;
  }

  // Nothing has been sent yet but the name of the method.
  void OpenIfTrusted() {
    if (FailIfOutOfFiles()) return Close();
    const Dialing& dialing = caller_->dialing;
    const absl::Status distrust =
        state_.access.checks_user() ? CheckCallee(caller_->context.peer()) : absl::OkStatus();
    if (distrust.ok()) return Open(dialing.pserver);
    caller_->context.TryCancel();
    const std::string reason(distrust.message());
    if (dialing.is_redial || (dialing.is_patient && absl::IsUnavailable(distrust))) {
      return DialAgain(reason);
    }
    state_.hub->machine().DialFailed(dialing.pserver, reason);
  }

  // gRPC tells the causes apart only in words.
  void OnDialFailed(bool /*ok*/) {
    const Dialing& dialing = caller_->dialing;
    protocol::Machine& machine = state_.hub->machine();
    const std::string reason = protocol::TextOf(protocol::BytesOf(caller_->status.error_message()));
    const grpc::StatusCode code = caller_->status.error_code();
    if (!dialing.is_redial && code == grpc::PERMISSION_DENIED) {
      return machine.DialFailed(dialing.pserver, reason);
    }
    if (FailIfOutOfFiles()) return;
    if (!dialing.is_redial &&
        (code == grpc::UNIMPLEMENTED || (code != grpc::UNAVAILABLE && !dialing.is_patient))) {
      return machine.DialFailed(dialing.pserver, "what answers there is not a blockmap pserver");
    }
    if (!dialing.is_redial && absl::StrContains(reason, "Ssl handshake failed")) {
      return machine.DialFailed(dialing.pserver,
                                "it has other --credentials than this process, or none");
    }
    if (reason == kHasNoPlan && std::ranges::count(state_.planless, dialing.pserver) == 0) {
      state_.planless.push_back(dialing.pserver);
    }
    // A proxy whose pserver is not up yet does that too.
    const bool hangs_up = code != grpc::UNAVAILABLE || absl::StrContains(reason, "Socket closed") ||
                          absl::StrContains(reason, "reset by peer");
    const std::string hint =
        "it hangs up at once; if it has --credentials, give this process the same";
    if (!dialing.is_patient) return machine.DialFailed(dialing.pserver, hangs_up ? hint : reason);
    DialAgain(hangs_up ? hint : "");
  }

  // `suspicion` is empty if the pserver just seems not to be up yet.
  void DialAgain(const std::string& suspicion) {
    Dialing& dialing = caller_->dialing;
    dialing.suspect_dials = suspicion.empty() ? 0 : dialing.suspect_dials + 1;
    if (dialing.suspect_dials == kSuspectDials && !dialing.is_redial) {
      state_.hub->machine().DialStalled(absl::StrCat("pserver ", dialing.pserver, ": ", suspicion));
    }
    caller_->pause.Set(state_.queue.get(), std::chrono::system_clock::now() + kDialPause,
                       Then(setup_, &Stream::OnPaused));
  }

  void OnPaused(bool /*ok*/) { New(state_).Dial(caller_->dialing); }

  void Open(std::optional<int> dialed) {
    state_.hub->Open(*this, dialed);
    Read();
  }

  void Read() {
    void* const tag = Then(reading_, &Stream::OnRead);
    caller_ ? caller_->call->Read(&frame_, tag) : callee_->call.Read(&frame_, tag);
  }

  void OnRead(bool ok) {
    if (!ok || !frame_.Dump(&received_).ok()) return Close();
    for (const grpc::Slice& slice : received_) {
      state_.hub->machine().Received(*this, std::as_bytes(std::span(slice.begin(), slice.size())));
    }
    received_.clear();
    frame_.Clear();
    if (!cancelled_) Read();
  }

  // A failure is left for the reading side to find, after what the peer said last.
  void OnWritten(bool ok) {
    if (!ok) return;
    outbox.Consume(std::exchange(frame_bytes_, 0));
    Flush();
  }

  State& state_;
  std::unique_ptr<Caller> caller_;
  std::unique_ptr<Callee> callee_;
  std::string address_;
  Operation setup_{};
  Operation reading_{};
  Operation writing_{};
  int pending_ = 0;
  bool cancelled_ = false;
  size_t frame_bytes_ = 0;  // Of the write under way.
  std::vector<grpc::Slice> slices_;
  grpc::ByteBuffer frame_;
  std::vector<grpc::Slice> received_;
};

void GrpcLinks::State::Accept() { Stream::New(*this).Accept(); }

void GrpcLinks::State::Serve() {
  void* tag = nullptr;
  for (bool ok = false; queue->Next(&tag, &ok);) {
    const Stream::Operation operation = *static_cast<Stream::Operation*>(tag);
    hub->Call([&] { operation.stream->Complete(operation, ok); });
  }
}

GrpcLinks::GrpcLinks(std::shared_ptr<Hub> hub, Shortcut shortcut, Access access, Service service)
    : state_(std::make_shared<State>()) {
  SilenceGrpc();
  state_->access = std::move(access);
  state_->method = std::string(service == Service::kJob ? kJobMethod : kLobbyMethod);
  LetMallocKeepBuffers();
  state_->hub = std::move(hub);
  state_->shortcut = std::move(shortcut);
  state_->thread = std::thread(&State::Serve, state_.get());
}

// gRPC ends no connection while a write to it is stuck, as one to a stopped process is.
GrpcLinks::~GrpcLinks() {
  std::packaged_task<void()> shutdown([state = std::move(state_)]() mutable {
    if (state->server != nullptr) state->server->Shutdown(std::chrono::system_clock::now());
    state->queue->Shutdown();
    state->thread.join();
    state->server.reset();
    state.reset();
  });
  const std::future<void> done = shutdown.get_future();
  std::thread thread(std::move(shutdown));
  done.wait_for(kLongestShutdown) == std::future_status::ready ? thread.join() : thread.detach();
}

absl::Status GrpcLinks::Listen(const std::string& endpoint, const std::string& local_name) {
  state_->local_name = local_name;
  grpc::EnableDefaultHealthCheckService(true);
  grpc::ServerBuilder& builder = state_->builder;
  // Otherwise two jobs could listen on one port, and each get some of the trainers.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, kHandshakeMilliseconds);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, kHandshakeMilliseconds);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, 4);
  builder.SetMaxReceiveMessageSize(kMaxReceivedFrameBytes);
  for (const auto& [name, value] : kFlowArguments) builder.AddChannelArgument(name, value);
  builder.AddListeningPort("dns:///" + endpoint, ServerCredentials(state_->access.credentials));
  builder.RegisterAsyncGenericService(&state_->service);
  state_->server = builder.BuildAndStart();
  if (state_->server == nullptr) {
    return BadInput("cannot listen on ", QuoteIfOdd(endpoint),
                    ": the port is in use, or the address is not one of this machine");
  }
  state_->hub->Call([&] { state_->Accept(); });
  return absl::OkStatus();
}

void GrpcLinks::Dial(int pserver, const std::string& endpoint, bool patient) {
  state_->dialed[pserver] = endpoint;
  Stream::New(*state_).Dial(
      {pserver, NewChannel(endpoint, state_->access.credentials, false), patient});
}

void GrpcLinks::Redial(int pserver) {
  Stream::New(*state_).Dial(
      {.pserver = pserver,
       .channel = NewChannel(state_->dialed.at(pserver), state_->access.credentials, true),
       .is_redial = true});
}

const std::vector<int>& GrpcLinks::planless() const { return state_->planless; }

void GrpcLinks::CloseAll() {
  for (const auto& each : state_->streams) each.second->Close();
}

}  // namespace blockmap::transport

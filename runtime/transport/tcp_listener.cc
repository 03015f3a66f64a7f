#include "runtime/transport/tcp_listener.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include <cerrno>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "base/log.h"
#include "base/status.h"
#include "base/text.h"
#include "runtime/transport/peer_user.h"
#include "runtime/transport/resolver.h"
#include "runtime/transport/tcp.h"

namespace blockmap::transport {
namespace {

constexpr char kFirstByteOfTls = 0x16;
constexpr size_t kMaxHttpRequestBytes = 8192;

// Returns 0, or an errno value.
int ListenAt(const TcpAddress& address, std::vector<FileDescriptor>& listeners) {
  FileDescriptor socket = NewTcpSocket(address.protocol().family());
  const int on = 1;
  const int off = 0;
  if (socket.get() < 0) return errno;
  // The launcher keeps the port for us by binding it too.
  setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  setsockopt(socket.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof(off));
  if (bind(socket.get(), address.data(), address.size()) != 0 ||
      listen(socket.get(), SOMAXCONN) != 0) {
    return errno;
  }
  listeners.push_back(std::move(socket));
  return 0;
}

std::string HttpResponseTo(absl::string_view request) {
  const bool is_health = absl::StartsWith(request, "GET /healthz ");
  const absl::string_view body = is_health ? "ok\n" : "this is blockmap; try /healthz\n";
  return absl::StrCat("HTTP/1.1 ", is_health ? "200 OK" : "404 Not Found",
                      "\r\nContent-Type: text/plain\r\nConnection: close\r\nContent-Length: ",
                      body.size(), "\r\n\r\n", body);
}

// The first byte tells a probe from a caller, and a caller with credentials from one without, so
// that each gets an answer that it can read.
class CalleeHandshake final : public Handshake {
 public:
  CalleeHandshake(FileDescriptor socket, Reception& reception)
      : Handshake(std::move(socket)), reception_(reception) {
    reception_.lobby.Enter(stream_->socket());
  }

  Need Continue() override { return (this->*stage_)(); }
  void End() override {
    reception_.lobby.Leave(socket());
    if (is_accepted_) reception_.on_accepted(std::move(stream_));
  }

 private:
  Need GoTo(Need (CalleeHandshake::*stage)()) { return (this->*(stage_ = stage))(); }

  Need LookAtFirstByte() {
    char first = 0;
    const ssize_t bytes = recv(socket(), &first, 1, MSG_PEEK);
    if (bytes <= 0) return bytes < 0 && errno == EAGAIN ? Need::kBytes : Need::kNothing;
    if (first == 'G') return GoTo(&CalleeHandshake::AnswerHttp);
    if (first != kFirstByteOfTls) return GoTo(&CalleeHandshake::ReadOpening);
    if (reception_.access.tls == nullptr) return Say(Answer::kRefused, "it has no --credentials");
    stream_->StartTls(*reception_.access.tls, /*is_caller=*/false);
    return GoTo(&CalleeHandshake::ContinueTls);
  }

  Need AnswerHttp() {
    std::array<char, kMaxHttpRequestBytes> room;
    const Stream::Result result = stream_->Read(std::as_writable_bytes(std::span(room)));
    request_.append(room.data(), result.bytes);
    if (result.has_ended || request_.size() > kMaxHttpRequestBytes) return Need::kNothing;
    if (!absl::StrContains(request_, "\r\n\r\n")) return Need::kBytes;
    const std::string response = HttpResponseTo(request_);
    stream_->Write(std::array{wire::BytesOf(response)});
    return Need::kNothing;
  }

  Need ContinueTls() {
    const Stream::TlsProgress progress = stream_->ContinueTls();
    if (progress == Stream::TlsProgress::kDone) return GoTo(&CalleeHandshake::ReadOpening);
    return progress == Stream::TlsProgress::kPending ? Need::kBytes : Need::kNothing;
  }

  Need ReadOpening() {
    const OpeningReader::Progress progress = opening_.Continue(*stream_);
    if (progress == OpeningReader::Progress::kDone) return Decide();
    return progress == OpeningReader::Progress::kPending ? Need::kBytes : Need::kNothing;
  }

  Need Decide() {
    if (reception_.access.tls != nullptr && !stream_->is_encrypted()) {
      return Say(Answer::kRefused, "it has --credentials; give this process the same");
    }
    if (reception_.access.checks_user()) {
      if (const absl::Status refusal = CheckUser(); !refusal.ok()) {
        // By the next call a file may have been closed.
        return Say(absl::IsResourceExhausted(refusal) ? Answer::kTryAgain : Answer::kRefused,
                   std::string(refusal.message()));
      }
    }
    if (opening_.version() != wire::kVersion) {
      return Say(Answer::kRefused,
                 absl::StrCat("it speaks version ", wire::kVersion,
                              " of the protocol, and this process version ", opening_.version(),
                              "; run one release of blockmap throughout a job"));
    }
    const auto wanted = static_cast<Service>(opening_.code());
    int job = 0;
    if (!absl::SimpleAtoi(opening_.text(), &job)) job = 0;
    if (wanted == Service::kHold || wanted == Service::kRelease) return AnswerHold(wanted, job);
    if (reception_.jobs != nullptr && job != 0 && reception_.jobs->job() != 0 &&
        job != reception_.jobs->job()) {
      return AnswerOtherJob(job, reception_.jobs->job());
    }
    if (wanted == reception_.service) return Say(Answer::kAccepted, reception_.local_name);
    if (wanted == Service::kJob && reception_.service == Service::kPlan) {
      return Say(Answer::kHasNoPlan, "it waits for trainer 0 to send the plan");
    }
    if (reception_.service == Service::kServe) {
      return Say(Answer::kRefused,
                 "it is a read-only pserver of `blockmap serve`, and cannot train");
    }
    if (wanted == Service::kServe) {
      return Say(Answer::kRefused,
                 "it belongs to a job that trains; to read that job's model, run `blockmap serve` "
                 "on its checkpoints");
    }
    return Say(Answer::kRefused, "it is a process of blockmap, but not one that takes this call");
  }

  Need AnswerHold(Service wanted, int job) {
    if (reception_.jobs == nullptr) return Say(Answer::kRefused, "it serves one job only");
    wanted == Service::kHold ? reception_.jobs->Hold(job) : reception_.jobs->Release();
    SendOpening(*stream_, static_cast<uint16_t>(Answer::kAccepted));
    return Need::kNothing;
  }

  Need AnswerOtherJob(int wanted, int own) {
    // A trainer that has left a job may call for the next while that one is still being saved.
    if (wanted == own + 1 && reception_.service == Service::kJob) {
      return Say(Answer::kIsInEarlierJob, "it has yet to end the job before");
    }
    return Say(
        Answer::kRefused,
        absl::StrCat("it is at the script's job ", own, ", and this process at job ", wanted,
                     "; every trainer must run the same jobs, and all must restart together"));
  }

  absl::Status CheckUser() const {
    ASSIGN_OR_RETURN(const PeerUser user, FindPeerUser(socket()));
    if (user == PeerUser::kOwn) return absl::OkStatus();
    return absl::PermissionDeniedError(
        user == PeerUser::kOther
            ? "it serves only the user who started it; to share a job, give every process "
              "--credentials"
            : "it cannot see which user is calling; give every process --credentials");
  }

  Need Say(Answer answer, const std::string& text) {
    is_accepted_ =
        SendOpening(*stream_, static_cast<uint16_t>(answer), text) && answer == Answer::kAccepted;
    if (!is_accepted_) VLOG(1) << "turned " << PeerAddress(socket()) << " away: " << text;
    return Need::kNothing;
  }

  Reception& reception_;
  Need (CalleeHandshake::*stage_)() = &CalleeHandshake::LookAtFirstByte;
  std::string request_;
  OpeningReader opening_;
  bool is_accepted_ = false;
};

}  // namespace

absl::StatusOr<std::vector<FileDescriptor>> ListenOnTcp(const std::string& endpoint) {
  const Resolution addresses = Resolve(endpoint);
  std::error_code error;
  std::vector<FileDescriptor> listeners;
  for (const TcpAddress& address : addresses.value_or(std::vector<TcpAddress>())) {
    // Every address means those of both families, since callers may know the host by either.
    const TcpAddress both(asio::ip::tcp::v6(), address.port());
    const bool is_any = address.address().is_unspecified();
    int failure = ListenAt(is_any ? both : address, listeners);
    if (is_any && failure != 0 && failure != EADDRINUSE) {
      failure = ListenAt({asio::ip::tcp::v4(), address.port()}, listeners);
    }
    error.assign(failure, std::generic_category());
    if (failure == EADDRINUSE) break;
  }
  // A name may also have an address of a family that this machine lacks.
  if (!listeners.empty() && error != std::errc::address_in_use) return listeners;
  return BadInput("cannot listen on ", QuoteIfOdd(endpoint), ": ",
                  addresses.ok() ? error.message() : addresses.status().message(),
                  "; give a free port, at an address of this machine");
}

void ReceiveCaller(EventLoop& loop, FileDescriptor socket, Reception& reception) {
  RunHandshake(loop, std::make_unique<CalleeHandshake>(std::move(socket), reception),
               kHandshakeTimeout);
}

}  // namespace blockmap::transport

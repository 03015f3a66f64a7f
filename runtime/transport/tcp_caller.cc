#include "runtime/transport/tcp_caller.h"

#include <poll.h>
#include <sys/socket.h>

#include <cerrno>
#include <deque>
#include <sstream>

#include "base/status.h"
#include "runtime/transport/peer_user.h"
#include "runtime/transport/resolver.h"
#include "runtime/transport/tcp.h"
#include "runtime/wire/text.h"

namespace blockmap::transport {
namespace {

using CallOutcome = CallResult::Outcome;

constexpr const char* kHangsUp = "it hangs up at once";

struct Attempt {
  EventLoop& loop;
  Call call;
  std::function<void(CallResult)> then;
  std::deque<TcpAddress> untried;
  CallResult result;
};

void TryNextAddress(const std::shared_ptr<Attempt>& attempt);

class CallerHandshake final : public Handshake {
 public:
  CallerHandshake(FileDescriptor socket, std::shared_ptr<Attempt> attempt)
      : Handshake(std::move(socket)), attempt_(std::move(attempt)) {}

  Need Continue() override { return (this->*stage_)(); }

  void End() override {
    if (result_.outcome == CallOutcome::kAccepted) result_.stream = std::move(stream_);
    stream_.reset();
    if (result_.outcome != CallOutcome::kUnreachable) attempt_->untried.clear();
    result_.address = attempt_->result.address;
    attempt_->result = std::move(result_);
    TryNextAddress(attempt_);
  }

 private:
  Need GoTo(Need (CallerHandshake::*stage)()) { return (this->*(stage_ = stage))(); }
  Need EndWith(CallOutcome outcome, absl::string_view text) {
    result_ = {outcome, std::string(text)};
    return Need::kNothing;
  }

  Need AwaitConnection() {
    if (pollfd event = {socket(), POLLOUT}; poll(&event, 1, 0) <= 0) return Need::kRoom;
    int error = 0;
    socklen_t size = sizeof(error);
    getsockopt(socket(), SOL_SOCKET, SO_ERROR, &error, &size);
    // While nothing listens at a port of this host, the kernel may pick that one to call from.
    if (error == 0 && OwnAddress(socket()) == PeerAddress(socket())) {
      // Unlike closing, this frees the port at once.
      const sockaddr nowhere = {.sa_family = AF_UNSPEC};
      std::ignore = connect(socket(), &nowhere, sizeof(nowhere));
      error = ECONNREFUSED;
    }
    if (error != 0) {
      result_ = {.text = std::generic_category().message(error),
                 .is_port_closed = error == ECONNREFUSED};
      return Need::kNothing;
    }
    if (attempt_->call.access.tls == nullptr) return Open();
    stream_->StartTls(*attempt_->call.access.tls, /*is_caller=*/true);
    return GoTo(&CallerHandshake::ContinueTls);
  }

  Need ContinueTls() {
    switch (stream_->ContinueTls()) {
      case Stream::TlsProgress::kPending:
        return Need::kBytes;
      case Stream::TlsProgress::kDone:
        return Open();
      case Stream::TlsProgress::kRejected:
        return EndWith(CallOutcome::kRefused,
                       "it has other --credentials than this process, or none");
      default:
        return EndWith(CallOutcome::kObstructed, kHangsUp);
    }
  }

  Need Open() {
    const Call& call = attempt_->call;
    if (!SendOpening(*stream_, static_cast<uint16_t>(call.service),
                     call.job == 0 ? "" : absl::StrCat(call.job))) {
      return EndWith(CallOutcome::kObstructed, kHangsUp);
    }
    return GoTo(&CallerHandshake::ReadAnswer);
  }

  Need ReadAnswer() {
    switch (answer_.Continue(*stream_)) {
      case OpeningReader::Progress::kPending:
        return Need::kBytes;
      case OpeningReader::Progress::kDone:
        return TakeAnswer();
      case OpeningReader::Progress::kForeign:
        return EndWith(CallOutcome::kObstructed,
                       "what answers there is not blockmap, or is another release of it");
      default:
        return EndWith(CallOutcome::kObstructed, kHangsUp);
    }
  }

  Need TakeAnswer() {
    const std::string text = wire::Printable(answer_.text());
    const auto answer = static_cast<Answer>(answer_.code());
    if (answer == Answer::kTryAgain) return EndWith(CallOutcome::kObstructed, text);
    if (answer == Answer::kHasNoPlan) return EndWith(CallOutcome::kHasNoPlan, text);
    if (answer == Answer::kIsInEarlierJob) return EndWith(CallOutcome::kIsInEarlierJob, text);
    if (answer != Answer::kAccepted) return EndWith(CallOutcome::kRefused, text);
    // These send nothing more. The callee has hung up, so its user could no longer be looked up.
    if (attempt_->call.service == Service::kHold || attempt_->call.service == Service::kRelease) {
      return EndWith(CallOutcome::kAccepted, text);
    }
    // Nothing has been sent yet but the opening.
    const absl::Status distrust = CheckUser();
    if (distrust.ok()) return EndWith(CallOutcome::kAccepted, text);
    const bool may_pass = absl::IsUnavailable(distrust) || absl::IsResourceExhausted(distrust);
    return EndWith(may_pass ? CallOutcome::kObstructed : CallOutcome::kRefused, distrust.message());
  }

  absl::Status CheckUser() const {
    if (!attempt_->call.access.checks_user() || !IsPeerOnLoopback(socket())) {
      return absl::OkStatus();
    }
    ASSIGN_OR_RETURN(const PeerUser user, FindPeerUser(socket()));
    if (user == PeerUser::kOwn) return absl::OkStatus();
    if (user == PeerUser::kOther) {
      return absl::PermissionDeniedError(
          "another user's process is at that port; choose another port, or to share a job give "
          "every process --credentials");
    }
    return absl::UnavailableError(
        "no process of this user is seen at that port; if the port is forwarded, give every "
        "process --credentials");
  }

  const std::shared_ptr<Attempt> attempt_;
  Need (CallerHandshake::*stage_)() = &CallerHandshake::AwaitConnection;
  OpeningReader answer_;
  CallResult result_ = {CallOutcome::kUnreachable, "it does not answer"};
};

void TryNextAddress(const std::shared_ptr<Attempt>& attempt) {
  while (!attempt->untried.empty()) {
    const TcpAddress address = attempt->untried.front();
    attempt->untried.pop_front();
    attempt->result.address = (std::ostringstream() << address).str();
    FileDescriptor socket = NewTcpSocket(address.protocol().family());
    if (socket.get() >= 0 &&
        (connect(socket.get(), address.data(), address.size()) == 0 || errno == EINPROGRESS)) {
      return RunHandshake(attempt->loop,
                          std::make_unique<CallerHandshake>(std::move(socket), attempt),
                          attempt->call.timeout);
    }
    attempt->result.text = std::generic_category().message(errno);
  }
  attempt->then(std::move(attempt->result));
}

}  // namespace

void MakeCall(EventLoop& loop, Call call, std::function<void(CallResult)> then) {
  const std::shared_ptr<Attempt> attempt(new Attempt{loop, std::move(call), std::move(then)});
  ResolveSoon(loop, attempt->call.endpoint, attempt->call.timeout,
              [attempt](const Resolution& found) {
                attempt->result.text = std::string(found.status().message());
                if (found.ok()) attempt->untried.assign(found->begin(), found->end());
                TryNextAddress(attempt);
              });
}

}  // namespace blockmap::transport

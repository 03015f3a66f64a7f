#include "runtime/transport/dialer.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "base/open_files.h"

namespace blockmap::transport {
namespace {

// The pause between attempts grows by the first, up to the second.
constexpr std::chrono::milliseconds kDialPauseStep(5);
constexpr std::chrono::milliseconds kMaxDialPause(250);
// A packet that was lost is resent ever more slowly, so a new attempt gets through sooner.
constexpr std::chrono::seconds kRedialTimeout(2);
// So many in a row are worth a warning.
constexpr int kSuspectAttempts = 20;
// For the socket and for looking up the host, and later for such files as the weights.
constexpr int kFilesToDial = 4;

}  // namespace

void Dialer::Dial(int line, int pserver, const std::string& endpoint, bool is_patient) {
  Try({line, pserver, endpoint, is_patient});
}

void Dialer::Redial(int line) {
  Try({.line = line, .endpoint = addresses_.at(line), .is_redial = true});
}

void Dialer::Try(Dialing dialing) {
  Call call = {dialing.endpoint, settings_.access, settings_.service, kHandshakeTimeout,
               settings_.job};
  if (dialing.is_redial) call.timeout = kRedialTimeout;
  MakeCall(threads_.NextIo(), std::move(call),
           [this, dialing = std::move(dialing)](CallResult result) {
             OnResult(dialing, std::move(result));
           });
}

bool Dialer::CheckFiles(const Dialing& dialing, int64_t count) {
  const absl::Status has_files = CheckCanOpenFiles(count);
  if (has_files.ok()) return true;
  // A job that runs may yet get its link back.
  const bool is_fatal = settings_.fails_without_files && !dialing.is_redial;
  dispatcher_.Call([&] {
    connection::Node& node = dispatcher_.node();
    is_fatal ? node.Fail(has_files) : node.NoteObstacle(std::string(has_files.message()));
  });
  return !is_fatal;
}

void Dialer::OnResult(const Dialing& dialing, CallResult result) {
  if (!CheckFiles(dialing, kFilesToDial)) return;
  if (result.outcome != CallResult::Outcome::kAccepted) {
    return OnFailure(dialing, result);
  }
  if (!dialing.is_redial && settings_.memory >= 0 && !result.text.empty()) {
    if (std::optional<FileDescriptor> socket = ConnectLocally(result.text)) {
      return OpenLocally(dialing, *std::move(socket));
    }
  }
  dispatcher_.Call([&] { addresses_[dialing.line] = result.address; });
  links_.Open(std::move(result.stream), {}, dialing.line);
}

void Dialer::OpenLocally(const Dialing& dialing, FileDescriptor socket) {
  const auto open = [this, dialing](std::unique_ptr<Stream> stream, LocalPeer peer) {
    int64_t links = 0;
    dispatcher_.Call([&] { links = links_.size(); });
    // A trainer goes on to keep a second descriptor of each pserver's memory.
    if (!CheckFiles(dialing, links + 1 + kFilesToDial)) return;
    if (stream != nullptr) return links_.Open(std::move(stream), std::move(peer), dialing.line);
    OnFailure(dialing, {CallResult::Outcome::kObstructed, "its memory did not arrive"});
  };
  ExchangeMemory(threads_.NextIo(), std::move(socket), settings_.memory, open);
}

void Dialer::OnFailure(Dialing dialing, const CallResult& result) {
  const CallResult::Outcome outcome = result.outcome;
  const std::string& reason = result.text;
  VLOG(1) << "cannot connect to " << dialing.endpoint << ": " << reason;
  const bool is_obstructed = outcome == CallResult::Outcome::kObstructed;
  dialing.obstructed_attempts = is_obstructed ? dialing.obstructed_attempts + 1 : 0;
  bool goes_on =
      dialing.is_redial || (dialing.is_patient && outcome != CallResult::Outcome::kRefused);
  dispatcher_.Call([&] {
    connection::Node& node = dispatcher_.node();
    if (!goes_on) return node.DialFailed(dialing.line, reason);
    if (result.is_port_closed) node.NobodyListens(dialing.line);
    goes_on = node.WantsLine(dialing.line);
    if (outcome == CallResult::Outcome::kHasNoPlan &&
        std::ranges::count(planless_, dialing.pserver) == 0) {
      planless_.push_back(dialing.pserver);
    }
    if (outcome == CallResult::Outcome::kIsInEarlierJob) node.NoteBusyPserver();
    if (dialing.obstructed_attempts == kSuspectAttempts && !dialing.is_redial) {
      node.NoteObstacle(absl::StrCat("pserver ", dialing.pserver, ": ", reason));
    }
  });
  if (!goes_on) return;
  const std::chrono::milliseconds pause =
      std::min(kDialPauseStep * ++dialing.attempts, kMaxDialPause);
  RunAfter(threads_.NextIo(), pause, [this, dialing] { Try(dialing); });
}

}  // namespace blockmap::transport

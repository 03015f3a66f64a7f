#include "base/log.h"

#include <atomic>
#include <csignal>
#include <cstdio>
#include <mutex>
#include <string>

#include "absl/strings/str_cat.h"
#include "base/event_channel.h"

namespace blockmap {
namespace {

std::atomic<LogHandler> log_handler = nullptr;

bool IsBelowMinLogLevel(Event::Kind kind) {
  switch (kind) {
    case Event::Kind::kInfo:
    case Event::Kind::kNotice:
    case Event::Kind::kWaiting:
      return FLAGS_minloglevel > google::GLOG_INFO;
    case Event::Kind::kWarning:
      return FLAGS_minloglevel > google::GLOG_WARNING;
    default:
      return false;  // It is unconditional, or has come through glog.
  }
}

class RoleSink final : public google::LogSink {
 public:
  // Never destroyed, since threads may log while the process exits.
  static RoleSink& Get() {
    static auto* const sink = new RoleSink;
    return *sink;
  }

  void SetRole(absl::string_view role) {
    const std::lock_guard lock(mutex_);
    role_ = std::string(role);
  }

  using google::LogSink::send;
  void send(google::LogSeverity severity, const char* /*path*/, const char* file, int line,
            const google::LogMessageTime& /*time*/, const char* text, size_t size) override {
    Event::Kind kind = Event::Kind::kError;
    if (severity == google::GLOG_INFO) kind = Event::Kind::kDebug;
    if (severity == google::GLOG_WARNING) kind = Event::Kind::kWarning;
    Log(kind, Role(), absl::StrCat(file, ":", line, "] ", absl::string_view(text, size)));
  }

 private:
  std::string Role() {
    const std::lock_guard lock(mutex_);
    return role_;
  }

  std::mutex mutex_;
  std::string role_ = "blockmap";
};

}  // namespace

// These lines do not pass through a glog stream, which would cut them at 30,000 bytes.
void Log(Event::Kind kind, absl::string_view role, absl::string_view message) {
  if (IsBelowMinLogLevel(kind)) return;
  const Event event = MakeEvent(kind, role, message);
  const EventWriter& supervisor = EventWriter::OfThisProcess();
  if (supervisor.replaces_log()) return supervisor.Write(event);
  if (const LogHandler handler = log_handler; handler == nullptr || !handler(event)) {
    const std::string line = LogLineOf(event);
    std::fwrite(line.data(), 1, line.size(), stderr);  // One call, so threads do not interleave.
  }
  // Those two are large or many, and no supervisor shows them.
  if (kind != Event::Kind::kBlockMap && kind != Event::Kind::kDebug) supervisor.Write(event);
}

google::LogSink* ProcessLogSink() { return &RoleSink::Get(); }

void SetLogRole(absl::string_view role) { RoleSink::Get().SetRole(role); }

void SetLogHandler(LogHandler handler) { log_handler = handler; }

void InitProcessLogging(absl::string_view role) {
  SetLogRole(role);
  google::InitGoogleLogging("blockmap");
  // Variables that were set for Paddle must not make glog print each line a second time.
  FLAGS_logtostderr = FLAGS_alsologtostderr = FLAGS_logtostdout = false;
  FLAGS_stderrthreshold = google::NUM_SEVERITIES;
  for (const google::LogSeverity severity :
       {google::GLOG_INFO, google::GLOG_WARNING, google::GLOG_ERROR, google::GLOG_FATAL}) {
    google::SetLogDestination(severity, "");
  }
  google::AddLogSink(ProcessLogSink());

  // glog counts SIGTERM as a crash. To us it is a request to save and stop.
  struct sigaction on_sigterm {};
  sigaction(SIGTERM, nullptr, &on_sigterm);
  google::InstallFailureSignalHandler();
  sigaction(SIGTERM, &on_sigterm, nullptr);
}

}  // namespace blockmap

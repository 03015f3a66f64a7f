#include "launcher/remote/remote_host.h"

#include <cerrno>
#include <csignal>
#include <fstream>

#include "base/status.h"
#include "launcher/process/signal_watch.h"
#include "launcher/remote/agent.h"

namespace blockmap::launcher {
namespace {

using Clock = std::chrono::steady_clock;

// An agent answers at once. Even a very large process is gone so long after SIGKILL.
constexpr std::chrono::seconds kMaxSilence(60);
constexpr std::chrono::seconds kMaxSilenceOnceInterrupted(5);
// So that one talkative host cannot keep the supervisor from the others.
constexpr std::chrono::milliseconds kMaxReceiveTime(50);

}  // namespace

class RemoteHost::RemoteProcess final : public Process {
 public:
  RemoteProcess(RemoteHost& host, int id) : host_(host), id_(id) {}
  ~RemoteProcess() override { RemoteProcess::Signal(SIGKILL); }

  void Poll() override {
    host_.ReceiveReports();
    if (killed_at_ && Clock::now() - *killed_at_ > kMaxSilence) {
      host_.Lose("its agent does not answer");
    }
    state_ = host_.processes_[id_].state;
  }

  void Signal(int signal) override {
    if (!alive()) return;
    if (signal == SIGKILL && !killed_at_) killed_at_ = Clock::now();
    proto::Request request;
    request.mutable_signal()->set_process(id_);
    request.mutable_signal()->set_signal(signal);
    host_.Send(request);
  }

  std::string TakeEventBytes() override {
    return std::exchange(host_.processes_[id_].event_bytes, {});
  }

 private:
  RemoteHost& host_;
  const int id_;
  std::optional<Clock::time_point> killed_at_;
};

RemoteHost::RemoteHost(Channel channel, std::function<std::string()> explain_loss)
    : explain_loss_(std::move(explain_loss)), channel_(std::move(channel)) {}

void RemoteHost::ReceiveReports() {
  const Clock::time_point deadline = Clock::now() + kMaxReceiveTime;
  for (proto::Report report; channel_ && channel_->Receive(report);) {
    Take(report);
    if (Clock::now() > deadline) return;
  }
  if (channel_ && !channel_->is_open()) Lose(explain_loss_());
}

void RemoteHost::Take(proto::Report& report) {
  if (report.has_greeting()) {
    if (report.greeting().version() != kAgentVersion) {
      return Lose("it has another release of blockmap; install the same one on every machine");
    }
    rank_ = report.greeting().rank();
  } else if (report.has_done()) {
    --unanswered_;
    const proto::Report::Done& done = report.done();
    if (!answer_.ok()) return;
    answer_ = done;
    if (done.code() != 0) {
      answer_ = absl::Status(static_cast<absl::StatusCode>(done.code()), done.message());
    }
  } else if (report.has_output()) {
    std::ofstream(processes_.at(report.output().process()).log, std::ios::app)
        << report.output().text();
  } else if (report.has_events()) {
    processes_.at(report.events().process()).event_bytes += report.events().text();
  } else {
    const proto::Report::State& news = report.state();
    processes_.at(news.process()).state = {.is_alive = news.is_alive(),
                                           .is_stopped = news.is_stopped(),
                                           .peak_bytes = news.peak_bytes(),
                                           .fatal_signal = news.fatal_signal(),
                                           .exit_status = news.exit_status(),
                                           .end_microseconds = news.end_microseconds()};
  }
}

void RemoteHost::Lose(const std::string& why) {
  loss_ = why;
  channel_.reset();
  explain_loss_ = nullptr;
  for (Followed& process : processes_) {
    if (std::exchange(process.state.is_alive, false)) process.state.host_loss = why;
  }
}

void RemoteHost::Send(const proto::Request& request) {
  ++unanswered_;
  if (channel_) channel_->Send(request);
}

absl::StatusOr<proto::Report::Done> RemoteHost::AwaitAnswers() {
  Clock::time_point last_answer = Clock::now();
  while (true) {
    const int before = unanswered_;
    ReceiveReports();
    if (unanswered_ == 0) return std::exchange(answer_, proto::Report::Done());
    if (unanswered_ < before) last_answer = Clock::now();
    const auto patience =
        SignalWatch::Interruption() == 0 ? kMaxSilence : kMaxSilenceOnceInterrupted;
    if (Clock::now() - last_answer > patience) Lose("its agent does not answer");
    if (!channel_) return absl::UnavailableError(loss_);
    Wait(std::chrono::milliseconds(100));
  }
}

absl::StatusOr<std::unique_ptr<Process>> RemoteHost::Start(const Command& command) {
  if (!std::ofstream(command.log, std::ios::app)) return FileError("write", command.log, errno);
  const int id = static_cast<int>(processes_.size());
  processes_.push_back({command.log, {.is_alive = channel_.has_value(), .host_loss = loss_}});
  proto::Request request;
  proto::Request::Start& start = *request.mutable_start();
  start.set_process(id);
  start.set_name(command.name);
  start.mutable_arguments()->Add(command.arguments.begin(), command.arguments.end());
  start.mutable_variables()->Add(command.variables.begin(), command.variables.end());
  Send(request);
  // The loss of the host is the process's to report, since a restart may mend that.
  if (const absl::Status status = AwaitAnswers().status(); !status.ok() && channel_) return status;
  return std::make_unique<RemoteProcess>(*this, id);
}

void RemoteHost::Dismiss(int exit_status) {
  proto::Request request;
  request.set_exit_status(exit_status);
  if (channel_) channel_->Send(request);
}

}  // namespace blockmap::launcher

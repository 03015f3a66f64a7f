#include "launcher/remote/agent.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>
#include <map>
#include <sstream>

#include "base/status.h"
#include "launcher/process/child.h"
#include "launcher/process/signal_watch.h"
#include "launcher/remote/node_resources.h"

namespace blockmap::launcher {
namespace {

// Past this, processes that write to their logs wait for the supervisor.
constexpr size_t kMaxUnsentBytes = 64 << 20;
// What a pipe can hold.
constexpr int kPipeBytes = 1 << 20;

class Agent {
 public:
  Agent(Channel& channel, const AgentOptions& options) : channel_(channel), options_(options) {}

  absl::StatusOr<int> Run() {
    SignalWatch signals;
    proto::Report greeting;
    greeting.mutable_greeting()->set_version(kAgentVersion);
    greeting.mutable_greeting()->set_rank(options_.rank);
    channel_.Send(greeting);
    while (true) {
      for (auto each = running_.begin(); each != running_.end();) {
        each = Follow(each->first, each->second) ? std::next(each) : running_.erase(each);
      }
      for (proto::Request request; channel_.Receive(request);) {
        if (request.has_exit_status()) return request.exit_status();
        Answer(Execute(request));
      }
      if (!channel_.is_open()) return absl::UnavailableError("the job's supervisor is gone");
      const int signal = signals.Wait(std::chrono::milliseconds(100), Awaited());
      if (signal != 0 && signal != SIGUSR1 && !options_.ignores_signals) {
        return absl::CancelledError("its agent was ended by a signal");
      }
    }
  }

 private:
  struct Running {
    Child child;
    FileDescriptor output;
    ProcessState reported;
    bool has_closed_output = false;
  };

  bool has_room() const { return channel_.unsent_bytes() < kMaxUnsentBytes; }

  std::vector<pollfd> Awaited() const {
    std::vector<pollfd> events = channel_.awaited();
    for (const auto& [id, running] : running_) {
      if (running.has_closed_output || !has_room()) continue;
      events.push_back({.fd = running.output.get(), .events = POLLIN});
    }
    return events;
  }

  absl::StatusOr<proto::Report::Done> Execute(const proto::Request& request) {
    if (request.has_start()) {
      RETURN_IF_ERROR(Start(request.start()));
    } else if (request.has_signal()) {
      const auto found = running_.find(request.signal().process());
      if (found != running_.end()) found->second.child.Signal(request.signal().signal());
    } else {
      ASSIGN_OR_RETURN(proto::Report::Done done, resources_.Execute(request));
      if (!done.has_facts()) return done;
      proto::MachineFacts& facts = *done.mutable_facts();
      if (!facts.has_address()) facts.set_address(options_.address);
      facts.set_supervisor_address(options_.supervisor_address);
      return done;
    }
    return proto::Report::Done();
  }

  void Answer(const absl::StatusOr<proto::Report::Done>& result) {
    proto::Report report;
    proto::Report::Done& done = *report.mutable_done() = result.value_or(proto::Report::Done());
    done.set_code(static_cast<int>(result.status().code()));
    done.set_message(std::string(result.status().message()));
    channel_.Send(report);
  }

  absl::Status Start(const proto::Request::Start& start) {
    ASSIGN_OR_RETURN(Pipe pipe, MakeOutputPipe());
    const Command command = {.name = start.name(),
                             .arguments = {start.arguments().begin(), start.arguments().end()},
                             .variables = {start.variables().begin(), start.variables().end()}};
    ASSIGN_OR_RETURN(Child child, Child::Start(command, {.log = pipe.writer.get()}));
    running_.emplace(start.process(), Running{std::move(child), std::move(pipe.reader)});
    return absl::OkStatus();
  }

  void ForwardEvents(int id, Child& child) {
    const std::string bytes = child.TakeEventBytes();
    for (size_t start = 0; start < bytes.size(); start += kPipeBytes) {
      proto::Report report;
      report.mutable_events()->set_process(id);
      report.mutable_events()->set_text(bytes.substr(start, kPipeBytes));
      channel_.Send(report);
    }
  }

  // Returns whether the process is still there. Its output and events go before the news of its
  // end.
  bool Follow(int id, Running& running) {
    running.child.Poll();
    const ProcessState& now = running.child.state();
    proto::Report report;
    if (has_room() || !now.is_alive) {
      const ssize_t count = read(running.output.get(), buffer_.data(), buffer_.size());
      running.has_closed_output = count == 0;
      if (count > 0) {
        report.mutable_output()->set_process(id);
        report.mutable_output()->set_text(buffer_.data(), count);
        channel_.Send(report);
      }
      ForwardEvents(id, running.child);
    }
    const ProcessState before = std::exchange(running.reported, now);
    if (now.is_alive && now.is_stopped == before.is_stopped &&
        now.peak_bytes == before.peak_bytes) {
      return true;
    }
    proto::Report::State& state = *report.mutable_state();
    state.set_process(id);
    state.set_is_alive(now.is_alive);
    state.set_is_stopped(now.is_stopped);
    state.set_peak_bytes(now.peak_bytes);
    state.set_fatal_signal(now.fatal_signal);
    state.set_exit_status(now.exit_status);
    state.set_end_microseconds(now.end_microseconds);
    channel_.Send(report);
    return now.is_alive;
  }

  Channel& channel_;
  const AgentOptions& options_;
  NodeResources resources_;
  std::map<int, Running> running_;
  std::vector<char> buffer_ = std::vector<char>(kPipeBytes);
};

}  // namespace

absl::StatusOr<int> RunAgent(Channel& channel, const AgentOptions& options) {
  AllowFilesForAJob();
  AddOwnFolderToPath();
  return Agent(channel, options).Run();
}

absl::StatusOr<int> RunSshAgent() {
  AgentOptions options;
  std::string port;
  std::istringstream(std::string(absl::NullSafeStringView(std::getenv("SSH_CONNECTION")))) >>
      options.supervisor_address >> port >> options.address;
  Channel channel(FileDescriptor(fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0)),
                  FileDescriptor(fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0)));
  return RunAgent(channel, options);
}

void AddOwnFolderToPath() {
  const char* const path = std::getenv("PATH");
  const std::string folder = std::filesystem::read_symlink("/proc/self/exe").parent_path();
  setenv("PATH", absl::StrCat(path != nullptr ? path : "/usr/bin:/bin", ":", folder).c_str(), 1);
}

}  // namespace blockmap::launcher

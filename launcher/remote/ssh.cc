#include "launcher/remote/ssh.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <thread>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "base/text.h"
#include "launcher/process/child.h"
#include "launcher/process/shell.h"
#include "launcher/process/signal_watch.h"
#include "launcher/supervise/log_files.h"

namespace blockmap::launcher {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

constexpr int kShellFoundNoCommand = 127;

struct Ssh {
  Child child;
  FileDescriptor errors;

  std::string WhyItEnded() {
    // Its output may close a moment before it has said why.
    for (const Clock::time_point deadline = Clock::now() + 1s;
         child.Poll(), child.alive() && Clock::now() < deadline;) {
      std::this_thread::sleep_for(5ms);
    }
    std::vector<std::string> lines = LastLines(absl::StrCat("/proc/self/fd/", errors.get()), 3);
    for (std::string& line : lines) absl::StripAsciiWhitespace(&line);
    if (lines.empty()) lines.emplace_back("the ssh connection was closed");
    if (child.exit_status() == kShellFoundNoCommand) {
      lines.emplace_back("install what is missing, or give the host a blockmap=PATH");
    }
    return absl::StrJoin(lines, "; ");
  }
};

// ssh takes the first value of an option, so the user's own come before these.
std::vector<std::string> SshArguments(const HostEntry& host, const SshHosts::Options& options) {
  constexpr int kUnansweredProbes = 3;
  const int64_t probe_seconds =
      std::max<int64_t>(options.failure_timeout / 1s / (kUnansweredProbes + 1), 1);
  std::vector<std::string> words = {
      "-T",
      "-oBatchMode=yes",
      "-oControlMaster=no",
      absl::StrCat("-oConnectTimeout=", std::max<int64_t>(options.failure_timeout / 1s, 10)),
      absl::StrCat("-oServerAliveInterval=", probe_seconds),
      absl::StrCat("-oServerAliveCountMax=", kUnansweredProbes)};
  if (host.port) words.push_back(absl::StrCat("-p", *host.port));
  const std::string executable =
      host.executable.empty()
          ? std::filesystem::read_symlink("/proc/self/exe").replace_filename("blockmap").string()
          : host.executable;
  words.insert(words.end(), {"--", host.destination, ShellLine({"exec", executable, "agent"})});
  return ShellCommand(options.command, words);
}

}  // namespace

absl::StatusOr<SshHosts> SshHosts::Read(const std::filesystem::path& host_file, int pservers,
                                        int trainers, Options options) {
  ASSIGN_OR_RETURN(const std::vector<HostEntry> entries, ReadHostFile(host_file));
  std::vector<ShareRequest> requests(entries.size());
  std::ranges::transform(entries, requests.begin(), &HostEntry::request);
  const absl::StatusOr<std::vector<Share>> shares = ShareOut(requests, pservers, trainers);
  RETURN_IF_ERROR(InContext(Quote(host_file.string()), shares.status()));
  SshHosts hosts;
  hosts.options_ = std::move(options);
  for (size_t line = 0; line < entries.size(); ++line) {
    const HostEntry& entry = entries[line];
    if ((*shares)[line].empty()) continue;
    hosts.entries_.push_back(entry);
    hosts.nodes_.push_back(
        {.name = entry.destination,
         .share = (*shares)[line],
         .address = entry.address,
         .folder = entry.folder.empty() ? std::filesystem::current_path().string() : entry.folder,
         .shares_files = false});
  }
  return hosts;
}

absl::StatusOr<std::shared_ptr<RemoteHost>> SshHosts::Call(const HostEntry& host) const {
  std::array<int, 2> ends{};
  FileDescriptor errors(memfd_create("ssh", MFD_CLOEXEC));
  if (errors.get() < 0 || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return FileError("make a connection to", host.destination, errno);
  }
  FileDescriptor ours(ends[0]);
  const FileDescriptor theirs(ends[1]);
  ASSIGN_OR_RETURN(Child child, Child::Start({"ssh", SshArguments(host, options_)},
                                             {.log = errors.get(), .talk = theirs.get()}));
  const auto ssh = std::make_shared<Ssh>(Ssh{std::move(child), std::move(errors)});
  FileDescriptor out(fcntl(ours.get(), F_DUPFD_CLOEXEC, 0));
  return std::make_shared<RemoteHost>(Channel(std::move(ours), std::move(out)),
                                      [ssh] { return ssh->WhyItEnded(); });
}

absl::StatusOr<Cluster> SshHosts::Connect(Cluster cluster, bool is_patient) const {
  AllowFilesForAJob();
  const Clock::time_point deadline = Clock::now() + options_.connect_timeout;
  for (size_t index = 0; index < cluster.size(); ++index) {
    if (cluster[index].share.empty()) continue;
    ASSIGN_OR_RETURN(cluster[index].remote, Call(entries_[index]));
  }
  for (size_t index = 0; index < cluster.size(); ++index) {
    if (cluster[index].share.empty()) continue;
    std::shared_ptr<RemoteHost>& remote = cluster[index].remote;
    for (remote->ReceiveReports(); !remote->rank(); remote->ReceiveReports()) {
      if (SignalWatch::Interruption() != 0) return absl::CancelledError("interrupted");
      const bool is_lost = !remote->loss().empty();
      if ((is_lost && !is_patient) || Clock::now() > deadline) {
        return absl::UnavailableError(
            absl::StrCat("cannot start blockmap on ", cluster[index].name, ": ",
                         is_lost ? remote->loss() : "no answer within --connect-timeout"));
      }
      if (is_lost) {
        std::this_thread::sleep_for(1s);
        ASSIGN_OR_RETURN(remote, Call(entries_[index]));
      }
      remote->Wait(100ms);
    }
  }
  return cluster;
}

}  // namespace blockmap::launcher

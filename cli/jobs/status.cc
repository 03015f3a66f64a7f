#include "base/status.h"

#include <unistd.h>

#include <future>
#include <iostream>
#include <memory>
#include <thread>

#include "absl/strings/match.h"
#include "base/text.h"
#include "cli/jobs/flags.h"
#include "cli/jobs/job_status.h"
#include "launcher/job/job_credentials.h"
#include "launcher/launch/job_record.h"
#include "plan/endpoints.h"
#include "runtime/serving/serving_client.h"

namespace blockmap::cli {
namespace {

constexpr const char* kSuccess = "the job is over, and has succeeded";

absl::StatusOr<std::vector<std::string>> EndpointsOf(const std::string& job) {
  std::error_code absent;
  if (absl::StrContains(job, ':') && !std::filesystem::exists(job, absent)) {
    return ParseEndpoints(job);
  }
  if (const std::filesystem::path record = launcher::JobRecordPath(job);
      std::filesystem::exists(record, absent)) {
    ASSIGN_OR_RETURN(const launcher::JobRecord launched, launcher::ReadJobRecord(record));
    if (!launched.end) return launched.pservers;
    return absl::UnavailableError(
        launched.end->exit_status == 0 ? kSuccess : "the job is over: " + launched.end->cause);
  }
  ASSIGN_OR_RETURN(const BlockMap map, ReadBlockMap(job));
  return map.pservers;
}

struct StatusArguments {
  std::string job;
  std::string timeout = "5s";
  std::string credentials;
  bool watch = false;
  std::string interval = "2s";
  bool json = false;
};

absl::StatusOr<wire::Status> AskPserver(const std::string& endpoint,
                                        std::chrono::milliseconds timeout,
                                        const JobOptions& options) {
  wire::Status answer;
  const absl::Status asked = AskStatus(endpoint, timeout, options, answer);
  // A read-only pserver turns that question away, and takes its own.
  if (asked.ok() || (!absl::IsDeadlineExceeded(asked) &&
                     serving::AskReadOnlyStatus(endpoint, timeout, options, answer).ok())) {
    return answer;
  }
  return asked;
}

// A job that restarts may have other ports and credentials, so each call looks them up.
absl::StatusOr<JobStatus> AskJob(const StatusArguments& arguments,
                                 std::chrono::milliseconds timeout) {
  JobOptions options = {.credentials = arguments.credentials};
  const std::filesystem::path own = launcher::CredentialsOfRun(arguments.job);
  if (std::error_code absent; options.credentials.empty() && std::filesystem::exists(own, absent)) {
    options.credentials = own;
  }
  ASSIGN_OR_RETURN(const std::vector<std::string> endpoints, EndpointsOf(arguments.job));
  // All at once, so that the timeouts of silent pservers do not add up.
  std::vector<std::future<absl::StatusOr<wire::Status>>> answers;
  answers.reserve(endpoints.size());
  for (const std::string& endpoint : endpoints) {
    answers.push_back(std::async(std::launch::async, AskPserver, endpoint, timeout, options));
  }
  JobStatus status = {std::chrono::steady_clock::now()};
  for (size_t j = 0; j < endpoints.size(); ++j)
    status.pservers.push_back({endpoints[j], answers[j].get()});
  return status;
}

absl::Status CheckAllAnswered(const JobStatus& status) {
  if (status.CountSilent() == 0) return absl::OkStatus();
  return absl::UnavailableError(
      absl::StrCat(status.CountSilent(), " of ", Counted(std::ssize(status.pservers), "pserver"),
                   " did not answer; the job may be over, or not started"));
}

// It ends once the job is over, or no pserver has answered for the timeout.
absl::Status WatchStatus(const StatusArguments& arguments, std::chrono::milliseconds timeout) {
  ASSIGN_OR_RETURN(const std::chrono::milliseconds interval,
                   DurationFlag("--interval", arguments.interval));
  const char* const separator = isatty(STDOUT_FILENO) != 0 ? "\x1b[H\x1b[2J" : "\n";
  std::optional<JobStatus> earlier;
  for (auto last_answer = std::chrono::steady_clock::now(); std::cout;
       std::this_thread::sleep_for(interval)) {
    absl::StatusOr<JobStatus> now = AskJob(arguments, timeout);
    if (earlier && now.status().message() == kSuccess) {
      std::cerr << kSuccess << '\n';
      break;
    }
    RETURN_IF_ERROR(now.status());
    if (now->CountSilent() == std::ssize(now->pservers)) {
      // The pservers of a launched script answer only once it has sent its plan.
      std::error_code absent;
      const bool is_starting =
          !earlier && std::filesystem::exists(launcher::JobRecordPath(arguments.job), absent);
      if (now->time - last_answer < (is_starting ? JobOptions().connect_timeout : timeout))
        continue;
      std::cerr << (earlier ? "no pserver answers any more\n" : StatusLines(*now));
      return earlier ? absl::OkStatus() : CheckAllAnswered(*now);
    }
    const JobStatus* const before = earlier ? &*earlier : nullptr;
    std::cout << (arguments.json ? StatusJson(*now, before) : separator + StatusTable(*now, before))
              << std::flush;
    last_answer = now->time;
    earlier = *std::move(now);
  }
  return absl::OkStatus();
}

absl::Status ShowStatus(const StatusArguments& arguments) {
  ASSIGN_OR_RETURN(const std::chrono::milliseconds timeout,
                   DurationFlag("--timeout", arguments.timeout));
  if (arguments.watch) return WatchStatus(arguments, timeout);
  ASSIGN_OR_RETURN(const JobStatus status, AskJob(arguments, timeout));
  std::cout << (arguments.json ? StatusJson(status, nullptr) : StatusLines(status)) << std::flush;
  return CheckAllAnswered(status);
}

}  // namespace

Run StatusCommand(Flags& flags) {
  const auto arguments = std::make_shared<StatusArguments>();
  flags.Text("JOB", arguments->job,
             "The folder of a run, a plan or the logs of `launch`, or HOST:PORT,HOST:PORT,...",
             Flags::kRequired);
  flags.Text("--timeout", arguments->timeout, "How long to wait for an answer", Flags::kOptional);
  flags.Text("--credentials", arguments->credentials,
             "The job's; else the run's own, else $BLOCKMAP_CREDENTIALS", Flags::kOptional);
  flags.Switch("--watch", arguments->watch, "Show a table of the job, and keep it up to date");
  flags.Text("--interval", arguments->interval, "How often --watch asks", Flags::kOptional);
  flags.Switch("--json", arguments->json, "Write the same figures as JSON, a line each time");
  return [arguments] { return ShowStatus(*arguments); };
}

}  // namespace blockmap::cli

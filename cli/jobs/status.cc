#include "base/status.h"

#include <unistd.h>

#include <future>
#include <iostream>
#include <memory>
#include <thread>

#include "base/text.h"
#include "cli/jobs/flags.h"
#include "cli/jobs/job_status.h"
#include "cli/jobs/running_job.h"
#include "launcher/launch/job_record.h"
#include "runtime/serving/serving_client.h"

namespace blockmap::cli {
namespace {

struct StatusArguments {
  RunningJob job;
  std::string timeout = "5s";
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

absl::StatusOr<JobStatus> AskJob(const StatusArguments& arguments,
                                 std::chrono::milliseconds timeout) {
  const JobOptions options = arguments.job.Options();
  ASSIGN_OR_RETURN(const std::vector<std::string> endpoints, arguments.job.Endpoints());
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
  const bool are_all_silent = status.CountSilent() == std::ssize(status.pservers);
  return absl::UnavailableError(absl::StrCat(
      status.CountSilent(), " of ", Counted(std::ssize(status.pservers), "pserver"),
      " did not answer", are_all_silent ? "; the job may be over, or not started" : ""));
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
    if (earlier && now.status().message() == kJobHasSucceeded) {
      std::cerr << kJobHasSucceeded << '\n';
      break;
    }
    RETURN_IF_ERROR(now.status());
    if (now->CountSilent() == std::ssize(now->pservers)) {
      // The pservers of a launched script answer only once it has sent its plan.
      std::error_code absent;
      const bool is_starting =
          !earlier && std::filesystem::exists(launcher::JobRecordPath(arguments.job.job), absent);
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
  arguments->job.Declare(flags);
  flags.Text("--timeout", arguments->timeout, "How long to wait for an answer", Flags::kOptional);
  flags.Switch("--watch", arguments->watch, "Show a table of the job, and keep it up to date");
  flags.Text("--interval", arguments->interval, "How often --watch asks", Flags::kOptional);
  flags.Switch("--json", arguments->json, "Write the same figures as JSON, a line each time");
  return [arguments] { return ShowStatus(*arguments); };
}

}  // namespace blockmap::cli

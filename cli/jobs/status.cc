#include "base/status.h"

#include <future>
#include <iostream>
#include <memory>

#include "absl/strings/match.h"
#include "base/text.h"
#include "cli/jobs/flags.h"
#include "launcher/job/job_credentials.h"
#include "launcher/launch/job_record.h"
#include "plan/endpoints.h"

namespace blockmap::cli {
namespace {

absl::StatusOr<std::vector<std::string>> EndpointsOf(const std::string& job) {
  std::error_code absent;
  if (absl::StrContains(job, ':') && !std::filesystem::exists(job, absent)) {
    return ParseEndpoints(job);
  }
  if (const std::filesystem::path record = launcher::JobRecordPath(job);
      std::filesystem::exists(record, absent)) {
    ASSIGN_OR_RETURN(const launcher::JobRecord launched, launcher::ReadJobRecord(record));
    if (!launched.end) return launched.pservers;
    return absl::UnavailableError(launched.end->exit_status == 0
                                      ? "the job is over, and has succeeded"
                                      : "the job is over: " + launched.end->cause);
  }
  ASSIGN_OR_RETURN(const BlockMap map, ReadBlockMap(job));
  return map.pservers;
}

absl::Status ShowStatus(const std::string& job, const std::string& timeout_text,
                        JobOptions options) {
  const std::filesystem::path own = launcher::CredentialsOfRun(job);
  if (std::error_code absent; options.credentials.empty() && std::filesystem::exists(own, absent)) {
    options.credentials = own;
  }
  ASSIGN_OR_RETURN(const std::chrono::milliseconds timeout,
                   DurationFlag("--timeout", timeout_text));
  ASSIGN_OR_RETURN(const std::vector<std::string> endpoints, EndpointsOf(job));
  // All at once, so that the timeouts of silent pservers do not add up.
  std::vector<std::future<absl::StatusOr<std::string>>> answers;
  answers.reserve(endpoints.size());
  for (const std::string& endpoint : endpoints) {
    answers.push_back(std::async(std::launch::async, AskStatus, endpoint, timeout, options));
  }
  int silent = 0;
  for (size_t j = 0; j < endpoints.size(); ++j) {
    const absl::StatusOr<std::string> answer = answers[j].get();
    if (!answer.ok()) ++silent;
    std::cout << endpoints[j] << ": " << (answer.ok() ? *answer : answer.status().message())
              << std::endl;
  }
  if (silent == 0) return absl::OkStatus();
  return absl::UnavailableError(
      absl::StrCat(silent, " of ", Counted(std::ssize(endpoints), "pserver"),
                   " did not answer; the job may be over, or not started"));
}

}  // namespace

Run StatusCommand(Flags& flags) {
  struct Arguments {
    std::string job;
    std::string timeout = "5s";
    std::string credentials;
  };
  const auto arguments = std::make_shared<Arguments>();
  flags.Text("JOB", arguments->job,
             "The folder of a run, a plan or the logs of `launch`, or HOST:PORT,HOST:PORT,...",
             Flags::kRequired);
  flags.Text("--timeout", arguments->timeout, "How long to wait for an answer", Flags::kOptional);
  flags.Text("--credentials", arguments->credentials,
             "The job's; else the run's own, else $BLOCKMAP_CREDENTIALS", Flags::kOptional);
  return [arguments] {
    return ShowStatus(arguments->job, arguments->timeout, {.credentials = arguments->credentials});
  };
}

}  // namespace blockmap::cli

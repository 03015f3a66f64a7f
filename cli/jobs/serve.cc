#include <deque>
#include <memory>
#include <thread>

#include "absl/strings/match.h"
#include "base/blame.h"
#include "base/log.h"
#include "base/status.h"
#include "base/text.h"
#include "cli/jobs/flags.h"
#include "cli/jobs/prometheus.h"
#include "plan/endpoints.h"
#include "plan/log_line.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/serving/follower.h"
#include "transpiler/planning/read_only.h"

namespace blockmap::cli {
namespace {

// Apart from the ports that a job on the same machine takes by default.
constexpr int kFirstServingPort = 6270;
constexpr std::chrono::milliseconds kPollPeriod(100);

struct ServeArguments {
  std::string checkpoints;
  std::string pservers = "1";
  std::optional<int64_t> index;
  std::string listen;
  std::string credentials;
  bool insecure = false;
  std::string prometheus;
};

absl::StatusOr<std::vector<std::string>> ServingEndpoints(const ServeArguments& arguments) {
  ASSIGN_OR_RETURN(std::vector<std::string> endpoints, ParseEndpoints(arguments.pservers));
  for (size_t j = 0; j < endpoints.size() && !absl::StrContains(arguments.pservers, ':'); ++j) {
    endpoints[j] = absl::StrCat("127.0.0.1:", kFirstServingPort + j);
  }
  if (arguments.index >= std::ssize(endpoints)) {
    return BadInput("--pservers has ", Counted(std::ssize(endpoints), "pserver"),
                    ", so none has index ", *arguments.index, "; indexes count from 0");
  }
  if (arguments.listen.empty()) return endpoints;
  if (!arguments.index && endpoints.size() > 1)
    return BadInput("--listen is for one pserver; add --index");
  if (!absl::StrContains(arguments.listen, ':') ||
      ParseEndpoints(arguments.listen).value_or(std::vector<std::string>()).size() != 1) {
    return BadInput("--listen: write HOST:PORT, not ", Quote(arguments.listen));
  }
  return endpoints;
}

// The newest that can be read. A job that has just started has none yet, nor perhaps its folder.
absl::StatusOr<checkpoint::Source> AwaitCheckpoint(const std::filesystem::path& folder,
                                                   Reporter& reporter) {
  for (bool is_first = true;; is_first = false) {
    std::vector<std::filesystem::path> paths;
    if (std::error_code absent; std::filesystem::exists(folder, absent)) {
      ASSIGN_OR_RETURN(paths, checkpoint::LocateAll(folder));
    }
    absl::Status newest_failure;
    for (const std::filesystem::path& path : paths) {
      absl::StatusOr<checkpoint::Source> source = checkpoint::Source::Open(path);
      if (source.ok()) return source;
      newest_failure.Update(source.status());
    }
    RETURN_IF_ERROR(newest_failure);
    if (is_first) reporter.Info("waiting for a first checkpoint in " + Quote(folder.string()));
    std::this_thread::sleep_for(kPollPeriod);
  }
}

struct RunningPserver {
  std::unique_ptr<serving::ReadOnlyPserver> pserver;
  StatusBoard board;
  std::shared_ptr<void> metrics;
};

absl::Status StartPserver(const ServeArguments& arguments, const JobOptions& job,
                          const BlockMap& map, int index, RunningPserver& running) {
  const std::string role = ProcessId::Pserver(index).Name();
  const std::string& endpoint = arguments.listen.empty() ? map.pservers[index] : arguments.listen;
  LogBlockMap(role, map);
  ASSIGN_OR_RETURN(running.pserver, serving::ReadOnlyPserver::Start(job, arguments.checkpoints, map,
                                                                    index, endpoint));
  running.board.Post([&running](wire::Status& status) { running.pserver->FillStatus(status); });
  ASSIGN_OR_RETURN(running.metrics, OfferMetrics(arguments.prometheus, index, running.board));
  Log(role, absl::StrCat("listening on ", endpoint, " for readers"));
  return absl::OkStatus();
}

// It has nothing to save, so it runs until a signal ends it.
absl::Status Serve(const ServeArguments& arguments) {
  const JobOptions job = {.credentials = arguments.credentials, .insecure = arguments.insecure};
  ASSIGN_OR_RETURN(const transport::Access access, transport::Access::Of(job));
  BlockMap map;
  ASSIGN_OR_RETURN(map.pservers, ServingEndpoints(arguments));
  const int first = static_cast<int>(arguments.index.value_or(0));
  const std::unique_ptr<Reporter> reporter = MakeProcessReporter(ProcessId::Pserver(first).Name());
  ASSIGN_OR_RETURN(const checkpoint::Source source,
                   AwaitCheckpoint(arguments.checkpoints, *reporter));
  map.variables = serving::VariablesOf(source.manifest);
  if (map.variables.empty())
    return BadInput(Quote(source.path.string()), " has no variable to serve");
  LayOutForReading(map);
  std::deque<RunningPserver> running;
  for (int index = first; index < (arguments.index ? first + 1 : std::ssize(map.pservers));
       ++index) {
    RETURN_IF_ERROR(StartPserver(arguments, job, map, index, running.emplace_back()));
  }
  std::vector<serving::PserverLink> links;
  links.reserve(map.pservers.size());
  for (const std::string& endpoint : map.pservers)
    links.emplace_back(endpoint, access, job.failure_timeout);
  serving::Follower follower(arguments.checkpoints, map, std::move(links), *running.front().pserver,
                             *reporter);
  for (;; std::this_thread::sleep_for(kPollPeriod)) {
    if (first == 0) RETURN_IF_ERROR(follower.Poll());
  }
}

}  // namespace

Run ServeCommand(Flags& flags) {
  const auto arguments = std::make_shared<ServeArguments>();
  flags.Text("CHECKPOINTS", arguments->checkpoints,
             "A folder of checkpoints to follow, or one checkpoint", Flags::kRequired);
  flags.Text("--pservers", arguments->pservers,
             "A count, for loopback ports from 6270, or HOST:PORT,...", Flags::kOptional);
  flags.Number("--index", arguments->index, 0,
               "Run only this one of them, as each of several machines does", Flags::kOptional);
  flags.Text("--listen", arguments->listen, "HOST:PORT to bind, if not this pserver's endpoint",
             Flags::kOptional);
  flags.Text("--credentials", arguments->credentials,
             "The file of `blockmap credentials`; else $BLOCKMAP_CREDENTIALS", Flags::kOptional);
  flags.Switch("--insecure", arguments->insecure, "No TLS and no credentials, on any address");
  DeclarePrometheus(flags, arguments->prometheus);
  return [arguments] { return Serve(*arguments); };
}

}  // namespace blockmap::cli

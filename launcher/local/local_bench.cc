#include "launcher/local/local_bench.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "launcher/job/commands.h"
#include "launcher/job/job_credentials.h"
#include "launcher/process/signal_watch.h"
#include "launcher/supervise/log_files.h"
#include "plan/folder.h"
#include "transpiler/pipeline.h"

namespace blockmap::launcher {
namespace {

using Json = nlohmann::ordered_json;

constexpr const char* kTimingsFile = "timings.json";
constexpr int64_t kMaxScale = 100;
constexpr int64_t kMaxSteps = 1'000;

absl::Status CheckWorkload(const bench::Workload& workload) {
  if (workload.scale > kMaxScale) return BadInput("--scale: give at most ", kMaxScale);
  if (workload.steps > kMaxSteps) return BadInput("--steps: give at most ", kMaxSteps);
  const char* other = workload.grows() ? "adagrad" : "adam";
  if (workload.optimizer != "sgd" && (workload.name == "sparse" || workload.optimizer != other)) {
    return BadInput("the ", workload.name, " workload has only --optimizer sgd",
                    workload.name == "sparse" ? "" : absl::StrCat(" and ", other));
  }
  if (workload.hashed && !workload.is_sparse())
    return BadInput("--hashed needs a table; add --workload sparse");
  return absl::OkStatus();
}

absl::Status WriteWorkloadPlan(LocalBench& bench, const std::filesystem::path& folder) {
  ProgramPair programs = bench::WorkloadPrograms(bench.workload);
  bench.transpile.loss_reduction = LossReduction::kSum;
  if (bench.workload.is_hashed()) bench.transpile.hashed = {"table"};
  ASSIGN_OR_RETURN(
      Plan plan, MakePlan(std::move(programs.main), std::move(programs.startup), bench.transpile));
  RETURN_IF_ERROR(CheckOwnPlan(plan));
  RETURN_IF_ERROR(CheckPserverOptions(bench.pserver, plan.map));
  return WritePlan(plan, folder);
}

absl::StatusOr<std::string> Summary(const LocalBench& bench, const RunFolder& run, int pservers) {
  Json summary = {{"workload", bench.workload.name},
                  {"hashed", bench.workload.is_hashed()},
                  {"optimizer", bench.workload.optimizer},
                  {"scale", bench.workload.scale},
                  {"steps", bench.workload.steps},
                  {"trainers", bench.transpile.trainers},
                  {"pservers", pservers},
                  {"device", bench.pserver.gpu ? "cuda" : "cpu"},
                  {"transport", bench.pserver.job.transport == Transport::kTcp ? "tcp" : "auto"},
                  {"tls", !bench.pserver.job.insecure}};
  int64_t peak = 0;
  for (int index = 0; index < pservers; ++index) {
    for (const std::string& line : LastLines(run.metrics(Role::kPserver, index), 1)) {
      peak = std::max<int64_t>(peak, Json::parse(line).at("max_mem_reserved_mb"));
    }
  }
  summary["pserver_max_mem_reserved_mb"] = peak;
  ASSIGN_OR_RETURN(const std::string timings, ReadFile(run.path() / kTimingsFile));
  summary.update(Json::parse(timings));
  return summary.dump() + "\n";
}

}  // namespace

absl::StatusOr<LocalResult> BenchLocally(LocalBench bench) {
  RETURN_IF_ERROR(CheckWorkload(bench.workload));
  ASSIGN_OR_RETURN(const ReservedPorts ports, ReservePservers(bench.transpile));
  const SignalWatch signals;  // So that no signal leaves the folder behind.
  ASSIGN_OR_RETURN(const TemporaryFolder folder, TemporaryFolder::Create());
  ASSIGN_OR_RETURN(const RunFolder run, RunFolder::Claim(folder.path()));
  RETURN_IF_ERROR(run.SetEarlierRunAside().status());
  RETURN_IF_ERROR(WriteWorkloadPlan(bench, run.path()));
  ASSIGN_OR_RETURN(bench.pserver.job, PrepareJob(bench.pserver.job, run, ports, bench.transpile));
  ASSIGN_OR_RETURN(const JobCredentials credentials,
                   JobCredentials::Provide(run.path(), bench.pserver.job));
  bench.pserver.log_every = bench.workload.all_steps();

  std::vector<Command> commands = PserverCommands(bench.executable, bench.pserver, run);
  for (int rank = 0; rank < bench.transpile.trainers; ++rank) {
    commands.push_back(
        {absl::StrCat("trainer ", rank),
         BenchTrainerArguments(bench.executable, bench.workload, bench.pserver.job, rank),
         run.log(Role::kTrainer, rank)});
  }
  LocalResult result;
  ASSIGN_OR_RETURN(result.end, SuperviseJob(commands, bench.pserver.job, {}));
  result.end.log.clear();  // It goes with the folder.
  if (result.end.exit_status == 0) {
    ASSIGN_OR_RETURN(result.summary, Summary(bench, run, static_cast<int>(ports.endpoints.size())));
  }
  return result;
}

absl::Status BenchAsTrainer(const bench::Workload& workload, const JobOptions& job, int rank) {
  ASSIGN_OR_RETURN(bench::Timings timings, bench::RunBenchTrainer(workload, job, rank));
  if (rank != 0) return absl::OkStatus();
  std::vector<double>& times = timings.step_milliseconds;
  std::ranges::sort(times);
  const auto rounded = [](double milliseconds) { return std::round(milliseconds * 1000) / 1000; };
  const Json figures = {
      {"trainer_bytes_per_step", timings.bytes_in_a_step},
      {"fastest_step_ms", rounded(times.front())},
      {"slowest_step_ms", rounded(times.back())},
      {"median_step_ms", rounded((times[times.size() / 2] + times[(times.size() - 1) / 2]) / 2)}};
  return WriteFile(job.plan / kTimingsFile, figures.dump());
}

}  // namespace blockmap::launcher

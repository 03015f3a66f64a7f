#include "runtime/server/pserver.h"

#include <sched.h>

#include "runtime/job.h"
#include "runtime/server/pserver_machine.h"
#include "runtime/tensors/initial_values.h"
#include "runtime/transport/network.h"
#include "transpiler/base/log.h"
#include "transpiler/base/status.h"
#include "transpiler/base/text.h"
#include "transpiler/plan/folder.h"
#include "transpiler/report/log_line.h"

namespace blockmap {
namespace {

// About a millisecond of work.
constexpr int64_t kSliceElementsOfAThread = int64_t{1} << 20;
// Enough batches to keep a GPU's lanes busy.
constexpr int64_t kSliceElementsOfAGpu = int64_t{1} << 23;

absl::Status CheckOptions(const PserverOptions& options, const BlockMap& map) {
  if (options.index < 0 || options.index >= std::ssize(map.pservers)) {
    return BadInput("the plan has ", Counted(std::ssize(map.pservers), "pserver"),
                    ", so none has index ", options.index, "; indexes count from 0");
  }
  if (options.staleness && map.mode != Mode::kAsync) {
    return BadInput("--staleness needs a plan made with --mode async");
  }
  if (options.staleness.value_or(0) < 0 || options.threads < 0) {
    return BadInput("--staleness and --threads cannot be negative");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<update::Shard>> LoadShard(
    const PserverOptions& options, const BlockMap& map,
    const std::optional<TensorFile>& initial_values, kernels::Device& device) {
  const std::string stem = PserverStem(options.index);
  ProgramPair programs;
  ASSIGN_OR_RETURN(programs.main, ReadPlanProgram(options.job.plan, map, stem));
  ASSIGN_OR_RETURN(programs.startup, ReadPlanProgram(options.job.plan, map, stem + kStartupSuffix));
  return update::Shard::Create(map, options.index, programs,
                               {.seed = options.seed,
                                .shareable = options.job.transport == Transport::kAuto,
                                .initial_values = initial_values ? &*initial_values : nullptr},
                               device);
}

}  // namespace

int UsableCores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

absl::Status RunPserver(const PserverOptions& options) {
  ASSIGN_OR_RETURN(const BlockMap map, ReadJobMap(options.job));
  RETURN_IF_ERROR(CheckOptions(options, map));
  const std::string role = absl::StrCat("pserver ", options.index);
  const auto log = [&](const std::string& message) { Log(role, message); };
  log(BlockMapLogLine(map));
  const int threads = options.threads > 0 ? options.threads : UsableCores();
  const std::unique_ptr<kernels::Device> device =
      options.gpu ? kernels::MakeGpuDevice(*options.gpu) : kernels::MakeCpuDevice(threads);
  std::optional<TensorFile> initial_values;
  if (!options.init.empty()) {
    ASSIGN_OR_RETURN(initial_values, OpenInitialValues(options.init, map));
  }
  const std::string start = DescribeStart(options.seed, initial_values);
  ASSIGN_OR_RETURN(const std::unique_ptr<update::Shard> shard,
                   LoadShard(options, map, std::exchange(initial_values, {}), *device));
  if (shard->arena().blocks.empty()) log("idle: this pserver owns no block");
  ASSIGN_OR_RETURN(const std::unique_ptr<PserverLog> step_log,
                   PserverLog::Open(role, options.log_every, options.metrics));
  ASSIGN_OR_RETURN(Trace trace, Trace::Open(options.job.trace, role, map.trainers + options.index,
                                            server::PserverMachine::TrackNames(map.trainers)));
  const int64_t slice = options.gpu ? kSliceElementsOfAGpu : kSliceElementsOfAThread * threads;
  server::PserverMachine machine({options.job, options.index, options.staleness, slice, start},
                                 *shard, *step_log, trace, log);

  ASSIGN_OR_RETURN(std::unique_ptr<transport::Network> network,
                   transport::Network::Start(machine, shard->arena_memory().descriptor()));
  const std::string& endpoint =
      options.listen.empty() ? map.pservers[options.index] : options.listen;
  RETURN_IF_ERROR(network->Listen(endpoint));
  log(absl::StrCat("listening on ", endpoint, " for ", Counted(map.trainers, "trainer")));
  if (machine.needs_coordinator()) network->Dial(0, map.pservers[0]);
  network->WaitUntil([&] { return machine.is_over(); });
  network.reset();

  step_log->Flush();
  trace.Write(map);
  RETURN_IF_ERROR(*machine.outcome());
  log(absl::StrCat("every trainer has left after ", Counted(machine.steps(), "step")));
  return absl::OkStatus();
}

absl::Status CheckPserverCanRun(const BlockMap& map, const Program& main, const Program& startup) {
  return update::Shard::CheckCanRun(map, main, startup);
}

}  // namespace blockmap

#include "launcher/remote/engine.h"

#include <sched.h>

#include <algorithm>
#include <cstring>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "base/hash.h"

namespace blockmap::launcher {
namespace {

class Variables {
 public:
  explicit Variables(const Environment& environment) : environment_(environment) {}

  absl::string_view Text(const char* name) const {
    return absl::NullSafeStringView(environment_(name));
  }
  // Slurm gives its batch and interactive steps ids that no int holds.
  std::optional<int> Number(const char* name) const {
    int number = 0;
    return absl::SimpleAtoi(Text(name), &number) && number >= 0 ? std::optional(number)
                                                                : std::nullopt;
  }
  bool HasAny(std::initializer_list<const char*> names) const {
    return std::ranges::any_of(names, [&](const char* name) { return !Text(name).empty(); });
  }
  std::string HashOf(std::initializer_list<const char*> names) const {
    SequenceHash hash;
    for (const char* name : names) hash.Add(Text(name));
    return HashText(hash.value());
  }

 private:
  const Environment& environment_;
};

std::optional<EngineTask> FindMpiTask(const Variables& given) {
  const std::optional<int> rank = given.Number("OMPI_COMM_WORLD_RANK");
  const std::optional<int> tasks = given.Number("OMPI_COMM_WORLD_SIZE");
  if (!rank || !tasks) return std::nullopt;
  const bool user_has_chosen =
      given.HasAny({"OMPI_MCA_hwloc_base_binding_policy", "OMPI_MCA_hwloc_base_cpu_list",
                    "OMPI_MCA_hwloc_base_cpu_set", "OMPI_MCA_orte_rankfile"}) ||
      absl::StrContains(absl::AsciiStrToLower(given.Text("OMPI_MCA_rmaps_base_mapping_policy")),
                        "pe=");
  return EngineTask{
      .rank = *rank,
      .tasks = *tasks,
      .job = given.HashOf({"PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"}),
      .is_on_one_machine = given.Number("OMPI_COMM_WORLD_LOCAL_SIZE") == tasks,
      .is_bound_by_default = given.HasAny({"OMPI_MCA_orte_bound_at_launch"}) && !user_has_chosen};
}

std::optional<EngineTask> FindSlurmTask(const Variables& given) {
  const std::optional<int> rank = given.Number("SLURM_PROCID");
  const std::optional<int> tasks = given.Number("SLURM_STEP_NUM_TASKS");
  // A batch script has a rank too, and so has a shell of `srun --pty`, whose other tasks are idle.
  if (!rank || !tasks || !given.Number("SLURM_STEP_ID") || given.HasAny({"SLURM_PTY_PORT"})) {
    return std::nullopt;
  }
  return EngineTask{.rank = *rank,
                    .tasks = *tasks,
                    .job = given.HashOf({"SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"}),
                    .is_on_one_machine = given.Number("SLURM_STEP_NUM_NODES") == 1 &&
                                         !given.HasAny({"SLURM_HET_SIZE"})};
}

}  // namespace

// Within an allocation of Slurm, mpirun's ranks also have the variables of its daemons' step.
std::optional<EngineTask> FindEngineTask(const Environment& environment) {
  const Variables given(environment);
  const std::optional<EngineTask> task = FindMpiTask(given);
  return task ? task : FindSlurmTask(given);
}

bool IsRequeued(const Environment& environment) {
  return Variables(environment).Number("SLURM_RESTART_COUNT") > 0;
}

void UnbindFromCores() {
  cpu_set_t all;
  std::memset(&all, 0xff, sizeof all);
  sched_setaffinity(0, sizeof all, &all);
}

}  // namespace blockmap::launcher

#include "launcher/job/engine.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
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

using Ancestors = std::function<CommandLines()>;

bool NamesCores(absl::string_view mapping) {
  const std::string text = absl::AsciiStrToLower(mapping);
  return absl::StrContains(text, "pe=") || absl::StrContains(text, "pe-list=") ||
         absl::StrContains(text, "rankfile");
}

// Open MPI 5 passes on none of its flags, so they show only on the node where mpirun runs.
bool HasBindingFlag(const std::vector<std::string>& command) {
  if (command.empty() || !absl::EndsWith(command[0], "prterun")) return false;
  return std::ranges::any_of(command, [](const std::string& word) {
    return absl::StrContains(word, "-bind-to") || absl::StrContains(word, "-cpu-set") ||
           absl::StrContains(word, "-cpu-list") || NamesCores(word);
  });
}

bool IsBoundByDefault(const Variables& given, const Ancestors& ancestors) {
  if (given.HasAny({"OMPI_MCA_hwloc_base_binding_policy", "OMPI_MCA_hwloc_base_cpu_list",
                    "OMPI_MCA_hwloc_base_cpu_set", "OMPI_MCA_orte_rankfile",
                    "PRTE_MCA_hwloc_default_binding_policy", "PRTE_MCA_hwloc_default_cpu_list"}) ||
      NamesCores(given.Text("OMPI_MCA_rmaps_base_mapping_policy")) ||
      NamesCores(given.Text("PRTE_MCA_rmaps_default_mapping_policy"))) {
    return false;
  }
  if (given.HasAny({"PRTE_LAUNCHED"})) return std::ranges::none_of(ancestors(), HasBindingFlag);
  return given.HasAny({"OMPI_MCA_orte_bound_at_launch"});
}

std::optional<EngineTask> FindOpenMpiTask(const Variables& given, const Ancestors& ancestors) {
  const std::optional<int> rank = given.Number("OMPI_COMM_WORLD_RANK");
  const std::optional<int> tasks = given.Number("OMPI_COMM_WORLD_SIZE");
  if (!rank || !tasks) return std::nullopt;
  return EngineTask{
      .rank = *rank,
      .tasks = *tasks,
      .job = given.HashOf({"PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"}),
      .is_on_one_machine = given.Number("OMPI_COMM_WORLD_LOCAL_SIZE") == tasks,
      .is_bound_by_default = IsBoundByDefault(given, ancestors)};
}

// No variable of MPICH names the job, but its proxy on each node is told where mpirun listens.
std::string ControlPortOf(const CommandLines& ancestors) {
  for (const std::vector<std::string>& command : ancestors) {
    const auto flag = std::ranges::find(command, "--control-port");
    if (command.end() - flag > 1) return flag[1];
  }
  return "";
}

// MPICH, and those that descend from it, such as Intel MPI.
std::optional<EngineTask> FindPmiTask(const Variables& given, const Ancestors& ancestors) {
  const std::optional<int> rank = given.Number("PMI_RANK");
  const std::optional<int> tasks = given.Number("PMI_SIZE");
  if (!rank || !tasks) return std::nullopt;
  const std::string names = given.HashOf({"I_MPI_HYDRA_UUID", "PMI_JOBID", "SLURM_JOB_ID"});
  return EngineTask{.rank = *rank,
                    .tasks = *tasks,
                    .job = HashText(StableHash(names + ControlPortOf(ancestors()))),
                    .is_on_one_machine = given.Number("MPI_LOCALNRANKS") == tasks};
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
// srun may set PMI's variables itself, but not the count of the ranks on a node.
std::optional<EngineTask> FindEngineTask(const Environment& environment,
                                         const Ancestors& ancestors) {
  const Variables given(environment);
  std::optional<EngineTask> task = FindOpenMpiTask(given, ancestors);
  if (!task && given.HasAny({"MPI_LOCALNRANKS"})) task = FindPmiTask(given, ancestors);
  if (!task) task = FindSlurmTask(given);
  return task ? task : FindPmiTask(given, ancestors);
}

CommandLines CommandsOfAncestors() {
  CommandLines commands;
  for (pid_t process = getppid(); process > 0;) {
    std::ifstream arguments(absl::StrCat("/proc/", process, "/cmdline"));
    std::vector<std::string>& command = commands.emplace_back();
    for (std::string word; std::getline(arguments, word, '\0');) command.push_back(word);
    std::ifstream status(absl::StrCat("/proc/", std::exchange(process, 0), "/status"));
    for (std::string line; std::getline(status, line);) {
      if (line.starts_with("PPid:") && absl::SimpleAtoi(line.substr(5), &process)) break;
    }
  }
  return commands;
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

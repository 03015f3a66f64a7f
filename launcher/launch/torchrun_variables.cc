#include "launcher/launch/torchrun_variables.h"

#include "absl/strings/str_cat.h"

namespace blockmap::launcher {

std::vector<std::string> TorchrunVariables(const TorchrunJob& job, const TorchrunWorker& worker,
                                           const std::string& rank) {
  // Left over from a torchrun, it would keep trainer 0 from opening the process group's store.
  std::vector<std::string> variables = {"TORCHELASTIC_USE_AGENT_STORE"};
  const auto set = [&](const char* name, const absl::AlphaNum& value) {
    variables.push_back(absl::StrCat(name, "=", value));
  };
  set("RANK", rank);
  set("WORLD_SIZE", job.trainers);
  set("LOCAL_WORLD_SIZE", worker.trainers_on_machine);
  set("GROUP_RANK", worker.machine);
  set("GROUP_WORLD_SIZE", job.machines);
  set("ROLE_NAME", "default");
  set("ROLE_RANK", rank);
  set("ROLE_WORLD_SIZE", job.trainers);
  if (!job.master.host.empty()) {
    set("MASTER_ADDR", job.master.host);
    set("MASTER_PORT", job.master.port);
    // Paddle's init_parallel_env opens its store at the first. It demands the second, and connects
    // to no trainer by it.
    for (const char* name : {"PADDLE_MASTER", "PADDLE_CURRENT_ENDPOINT"}) {
      set(name, absl::StrCat(job.master.host, ":", job.master.port));
    }
  }
  // By this one Lightning knows that its processes exist already. It looks for it before Slurm's.
  set("TORCHELASTIC_RUN_ID", job.run_id);
  if (job.restarts) set("TORCHELASTIC_RESTART_COUNT", *job.restarts);
  set("TORCHELASTIC_MAX_RESTARTS", job.max_restarts);
  if (worker.threads > 0) set("OMP_NUM_THREADS", worker.threads);
  // The defaults of Lightning's Trainer, which demands that their product is the world's size.
  set("PL_TRAINER_DEVICES", job.is_even ? worker.trainers_on_machine : job.trainers);
  set("PL_TRAINER_NUM_NODES", job.is_even ? job.machines : 1);
  return variables;
}

}  // namespace blockmap::launcher

// What torchrun tells its workers. PyTorch, accelerate and Lightning read a job's layout from it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "launcher/job/addresses.h"

namespace blockmap::launcher {

// torchrun's own default, for where no free port can be asked for.
inline constexpr const char* kDefaultMasterPort = "29500";

// What all trainers have in common.
struct TorchrunJob {
  int trainers = 0;
  int machines = 1;     // Those that have trainers.
  bool is_even = true;  // Each of them has as many.
  HostAndPort master;   // Where trainer 0 may listen. Empty if that is not known.
  std::string run_id;
  std::optional<int64_t> restarts;
  int64_t max_restarts = 0;
};

// What the trainers of one machine have in common.
struct TorchrunWorker {
  std::string machine;  // Its index, as text since Kubernetes fills that in itself.
  int trainers_on_machine = 1;
  int threads = 0;  // 0: OMP_NUM_THREADS stays as it is.
};

// In the form of Command::variables. LOCAL_RANK is not among them, since pservers get it too.
std::vector<std::string> TorchrunVariables(const TorchrunJob& job, const TorchrunWorker& worker,
                                           const std::string& rank);

}  // namespace blockmap::launcher

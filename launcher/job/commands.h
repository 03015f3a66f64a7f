// The command lines that give `blockmap pserver` and `blockmap trainer` their options.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "runtime/bench/workload.h"
#include "runtime/pserver/pserver.h"
#include "runtime/trainer/trainer.h"

namespace blockmap::launcher {

// They state the process's place in the job, so that no environment variable can change it.
std::vector<std::string> PserverArguments(const std::filesystem::path& executable,
                                          const PserverOptions& options);
std::vector<std::string> TrainerArguments(const std::filesystem::path& executable,
                                          const TrainerOptions& options);
std::vector<std::string> BenchTrainerArguments(const std::filesystem::path& executable,
                                               const bench::Workload& workload,
                                               const JobOptions& job, int rank);

}  // namespace blockmap::launcher

// The pserver as a whole: what `blockmap pserver` runs.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "blockmap/client.h"
#include "plan/plan.h"
#include "runtime/job/checkpoint_options.h"
#include "runtime/job/status_board.h"
#include "runtime/kernels/gpu.h"

namespace blockmap {

struct PserverOptions {
  JobOptions job;  // Without a plan it must list the pservers, and trainer 0 sends the plan.
  int index = 0;
  std::string listen;  // "HOST:PORT" to bind, if not this pserver's own endpoint.
  // For initializers whose own seed is 0. If absent, that of the checkpoint that the job starts
  // from. A fresh job takes the one that comes with trainer 0's plan, or else `default_seed`.
  std::optional<uint64_t> seed;
  std::filesystem::path init;  // If set, a file or folder whose tensors replace initial values.
  // Async only: how many steps a trainer may be ahead of the slowest one.
  std::optional<int64_t> staleness;
  int threads = 0;                    // 0: as many as the process may run on.
  std::shared_ptr<kernels::Gpu> gpu;  // If set, holds and updates the blocks.
  CheckpointOptions checkpoints;
  bool watches_signals = false;  // Those of save_signals.h, with checkpoints, and dismissal.h.
  int64_t log_every = 10;
  std::filesystem::path metrics;  // If set, gets the log's figures as JSON Lines.
  uint64_t default_seed = 0;
  // An engine starts it again if it fails, so it fails if its script vanishes between two jobs.
  bool is_restartable = false;
  std::string prometheus;          // The flag of that name, for a launcher to pass on.
  bool replaces_trainers = false;  // A new process may take the place of a lost sync trainer.
  bool joins = false;  // It has no plan, and waits for a job that is running to give it blocks.
  // Makes a pserver's programs for a map, from the source of a plan. Without it, this pserver
  // cannot take part in a resize.
  std::function<absl::StatusOr<ProgramPair>(const std::string& source, const BlockMap& map,
                                            int pserver)>
      make_programs;
  StatusBoard* status_board = nullptr;  // If set, it gets this pserver's status.
};

absl::Status CheckPserverOptions(const PserverOptions& options, const BlockMap& map);

// Serves until every trainer has left, or the job fails. One without a plan goes on to the next job
// for as long as its script has one.
absl::Status RunPserver(const PserverOptions& options);

// Refuses, naming all of them, the ops and types of a pserver's programs that it cannot run.
// Allocates no block.
absl::Status CheckPserverCanRun(const BlockMap& map, const Program& main, const Program& startup);

// Asks the live pserver at `endpoint` for its status.
absl::Status AskStatus(const std::string& endpoint, std::chrono::milliseconds timeout,
                       const JobOptions& job, wire::Status& status);

}  // namespace blockmap

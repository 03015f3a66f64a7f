// The transpiler as a library: what `blockmap transpile` and `blockmap verify` call.
// Both functions may be called from several threads at once.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "blockmap/block_map.h"

namespace blockmap {

struct TranspileOptions {
  // A count, meaning loopback ports from 6170, or "HOST:PORT,HOST:PORT".
  std::string pservers = "1";
  int trainers = 1;
  Mode mode = Mode::kSync;
  Policy policy = Policy::kBalanced;
  Target target = Target::kNative;
  int64_t min_block_elements = 8192;
  std::optional<int64_t> pserver_memory_bytes;  // Refuse a plan that needs more on any pserver.
  std::optional<LossReduction> loss_reduction;  // Inferred from the program if absent.
  std::filesystem::path dump_dir;               // If set, gets readable text after each pass.
  std::vector<std::string> hashed;              // Tables whose ids are any 64-bit keys.
  std::filesystem::path table_config;  // Tables' own optimizers and limits, as docs/tables.md says.
  std::filesystem::path profile;       // A run's traffic, which is then spread as evenly as memory.
  std::filesystem::path previous;  // A plan or a block map whose blocks stay in place if they can.
  // "bfloat16" or "float16": the type in which the rows of float32 tables and their gradients
  // travel.
  std::string transit_dtype;
  int replicas =
      1;  // The owners of each block. More than one needs sync mode and the native target.
};

// Reads a one-process training program and its startup program, and writes a verified plan to the
// folder `out`, replacing any plan there. Logs warnings and the block map line to standard error.
// Bad input gives kInvalidArgument. After any failure `out` is as it was.
absl::StatusOr<BlockMap> Transpile(const std::filesystem::path& main_program,
                                   const std::filesystem::path& startup_program,
                                   const TranspileOptions& options,
                                   const std::filesystem::path& out);

// The faults of the plan in `folder`, a sentence each; none if it is sound. Fails only if the
// folder holds no plan.
absl::StatusOr<std::vector<std::string>> VerifyPlan(const std::filesystem::path& folder);

}  // namespace blockmap

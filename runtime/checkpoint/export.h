// Whole variables out of a checkpoint: what `blockmap export` runs.
#pragma once

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"

namespace blockmap::checkpoint {

struct ExportOptions {
  std::filesystem::path checkpoint;  // As Locate takes it.
  std::filesystem::path out;
  bool for_paddle = false;
  bool with_state = false;      // Paddle's folder always has it, since Paddle's loader wants it.
  std::filesystem::path since;  // If set, large and hashed tables give only what differs.
  std::string rows;  // If set, tables' rows are stored as "float16", "bfloat16" or "int8".
};

// Holds a few megabytes at a time. Returns a line on what it wrote.
absl::StatusOr<std::string> Export(const ExportOptions& options);

}  // namespace blockmap::checkpoint

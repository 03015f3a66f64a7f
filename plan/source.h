// What a plan was made from, as the bytes of Plan::source. docs/programs.md defines them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "blockmap/block_map.h"

namespace blockmap {

inline constexpr absl::string_view kSourceStart = "blockmap source\n";

// All that shapes a native plan's programs, except what its map says of the layout.
struct PlanSource {
  std::string main_program;
  std::string startup_program;
  std::string table_config;  // Empty if there was none.
  std::vector<std::string> hashed;
  std::string transit_dtype;
  int64_t min_block_elements = 1;
  Mode mode = Mode::kSync;
  std::optional<LossReduction> loss_reduction;

  bool operator==(const PlanSource&) const = default;
};

// Empty if it would pass kMaxFileBytes, since a plan is still of use without its source.
std::string SerializeSource(PlanSource source);
absl::StatusOr<PlanSource> ParseSource(absl::string_view bytes);

}  // namespace blockmap

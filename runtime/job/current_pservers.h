// How a trainer that is started again alone finds a job whose pservers have moved. Its other
// settings stay those of the job's start, since its plan is made from them.
#pragma once

#include <cstdlib>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/status.h"
#include "plan/endpoints.h"

namespace blockmap {

inline constexpr const char* kCurrentPserversVariable = "BLOCKMAP_CURRENT_PSERVERS";

// The endpoints of the job's latest epoch, by index. Empty if the variable is not set.
inline absl::StatusOr<std::vector<std::string>> ReadCurrentPservers() {
  const std::string list(absl::NullSafeStringView(std::getenv(kCurrentPserversVariable)));
  if (list.empty()) return std::vector<std::string>();
  absl::StatusOr<std::vector<std::string>> endpoints = ParseEndpoints(list);
  if (!endpoints.ok()) return InContext(kCurrentPserversVariable, endpoints.status());
  return endpoints;
}

}  // namespace blockmap

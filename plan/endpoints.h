#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace blockmap {

inline constexpr int kMaxPservers = 16'384;
inline constexpr int kMaxTrainers = 65'536;

// Reads "HOST:PORT,HOST:PORT", or a count, which means loopback ports from 6170.
absl::StatusOr<std::vector<std::string>> ParseEndpoints(absl::string_view text);

// For each endpoint the number of its host. Hosts are counted from 0 in order of first appearance.
std::vector<int> NumberHosts(const std::vector<std::string>& endpoints);

}  // namespace blockmap

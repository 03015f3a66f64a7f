// Who a process is in its job, from flags or from Paddle's environment variables.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "blockmap/block_map.h"

namespace blockmap::launcher {

inline constexpr const char* kPlanVariable = "BLOCKMAP_PLAN";

enum class Role { kPserver, kTrainer };

// Where one is given, the variables of the same meaning are not read.
struct MembershipFlags {
  std::string pservers;
  std::optional<int64_t> trainers;
  std::optional<int64_t> index;  // A trainer's rank. Giving it also settles the role.
};

struct Membership {
  std::vector<std::string> pservers;
  int trainers = 0;
  int index = 0;

  bool operator==(const Membership&) const = default;
};

// Like getenv.
using Environment = std::function<const char*(const char* name)>;

// Takes each fact from `flags`, else from `environment`, else from `map`.
absl::StatusOr<Membership> FindMembership(Role role, const MembershipFlags& flags,
                                          const Environment& environment, const BlockMap& map);

}  // namespace blockmap::launcher

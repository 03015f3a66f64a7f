#include "runtime/memory/cgroup.h"

#include <sched.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "runtime/memory/kernel_figures.h"

namespace blockmap {
namespace {

namespace fs = std::filesystem;

// v1 writes "no limit" as the largest multiple of a page.
constexpr int64_t kUnlimitedBytes = int64_t{1} << 62;

// The folders of the groups that hold this process, from the top of what is mounted to its own.
struct Hierarchy {
  bool is_v1 = false;
  std::vector<fs::path> groups;
};

bool Lists(absl::string_view names, absl::string_view name) {
  return absl::StrContains(absl::StrCat(",", names, ","), absl::StrCat(",", name, ","));
}

fs::path PathInMountInfo(absl::string_view field) {
  return absl::StrReplaceAll(field,
                             {{"\\040", " "}, {"\\011", "\t"}, {"\\012", "\n"}, {"\\134", "\\"}});
}

Hierarchy FindHierarchy(const fs::path& root, absl::string_view controller) {
  Hierarchy hierarchy;
  fs::path own;
  // A line is "ID:CONTROLLERS:PATH". That of v2 lists none, and has those that v1 does not.
  std::ifstream memberships(root / "proc/self/cgroup");
  for (std::string line; !hierarchy.is_v1 && std::getline(memberships, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    hierarchy.is_v1 = Lists(fields[1], controller);
    if (hierarchy.is_v1 || fields[1].empty()) own = fields[2];
  }
  // A line is "ID PARENT DEVICE ROOT MOUNT_POINT ... - TYPE SOURCE OPTIONS". In a container, ROOT
  // is often the container's own group.
  std::ifstream mounts(root / "proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    if (!absl::StrContains(line, hierarchy.is_v1 ? " - cgroup " : " - cgroup2 ")) continue;
    const std::vector<absl::string_view> fields = absl::StrSplit(line, ' ');
    if (fields.size() < 5 || (hierarchy.is_v1 && !Lists(fields.back(), controller))) continue;
    const fs::path below = own.lexically_relative(PathInMountInfo(fields[3]));
    if (below.empty() || *below.begin() == "..") continue;
    std::vector<fs::path> groups = {root / PathInMountInfo(fields[4]).relative_path()};
    for (const fs::path& name : below) {
      if (name != ".") groups.push_back(groups.back() / name);
    }
    // Of several mounts, take the one that shows the most. A later one may hide an earlier one.
    if (groups.size() >= hierarchy.groups.size()) hierarchy.groups = std::move(groups);
  }
  return hierarchy;
}

// Absent if there is no such file, or it says "max".
std::optional<int64_t> NumberIn(const fs::path& file) {
  int64_t number = 0;
  return std::ifstream(file) >> number ? std::optional(number) : std::nullopt;
}

void KeepLeast(std::optional<int64_t>& least, std::optional<int64_t> value) {
  if (value && (!least || *value < *least)) least = value;
}

std::optional<int64_t> AvailableIn(const fs::path& group, bool is_v1) {
  const fs::path figures = group / "memory.stat";
  std::optional<int64_t> limit;
  if (is_v1) {
    limit = NumberIn(group / "memory.limit_in_bytes");
    // This one covers the groups above, which a container does not see.
    KeepLeast(limit, NumberAfter("hierarchical_memory_limit", figures));
  } else {
    limit = NumberIn(group / "memory.max");
    // Past this one the kernel does not kill, but slows the group to a crawl.
    KeepLeast(limit, NumberIn(group / "memory.high"));
  }
  if (!limit || *limit >= kUnlimitedBytes) return std::nullopt;
  const int64_t used = NumberAfter(is_v1 ? "total_rss" : "anon", figures).value_or(0) +
                       NumberAfter(is_v1 ? "total_shmem" : "shmem", figures).value_or(0);
  return std::max<int64_t>(*limit - used, 0);
}

std::optional<int64_t> CoresOf(const fs::path& group, bool is_v1) {
  int64_t quota = 0;
  int64_t period = 0;
  if (is_v1) {
    quota = NumberIn(group / "cpu.cfs_quota_us").value_or(0);
    period = NumberIn(group / "cpu.cfs_period_us").value_or(0);
  } else {
    std::ifstream(group / "cpu.max") >> quota >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return (quota - 1) / period + 1;
}

}  // namespace

std::optional<int64_t> CgroupAvailableBytes(const fs::path& root) {
  const Hierarchy hierarchy = FindHierarchy(root, "memory");
  std::optional<int64_t> least;
  for (const fs::path& group : hierarchy.groups) {
    // Before Linux 5.11, a v1 group could leave those below it out of its limit.
    if (group != hierarchy.groups.back() && NumberIn(group / "memory.use_hierarchy") == 0) continue;
    KeepLeast(least, AvailableIn(group, hierarchy.is_v1));
  }
  return least;
}

std::optional<int64_t> CgroupCores(const fs::path& root) {
  const Hierarchy hierarchy = FindHierarchy(root, "cpu");
  std::optional<int64_t> least;
  for (const fs::path& group : hierarchy.groups) KeepLeast(least, CoresOf(group, hierarchy.is_v1));
  return least;
}

int UsableCores() {
  // One set has room for 1,024 cores, and the call fails on a machine that could have more.
  std::array<cpu_set_t, 8> allowed{};
  if (sched_getaffinity(0, sizeof(allowed), allowed.data()) != 0) return 1;
  const int cores = CPU_COUNT_S(sizeof(allowed), allowed.data());
  return static_cast<int>(std::min<int64_t>(cores, CgroupCores().value_or(cores)));
}

}  // namespace blockmap

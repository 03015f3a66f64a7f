#include "transpiler/report/log_restarts.h"

#include <algorithm>
#include <optional>
#include <utility>

namespace blockmap {
namespace {

// Bounds the work for each process, whatever a log holds.
constexpr size_t kMaxStarts = 1000;

struct Start {
  size_t map = 0;
  const EpochNote* after = nullptr;  // The epoch in which the run before it ended, if a later one.
};

// A repeat tells nothing, since a trainer also logs its map when it is started again alone.
void AddUnlessRepeat(const Start& start, std::vector<Start>& starts) {
  if (starts.empty() || starts.back().map != start.map) starts.push_back(start);
}

std::vector<Start> StartsOf(const RoleLines& role, const std::vector<int64_t>& pserver_counts) {
  std::vector<Start> starts;
  const EpochNote* epoch = nullptr;
  for (const EpochLine& line : role.lines) {
    if (line.note) {
      epoch = &*line.note;
    } else if (pserver_counts[line.map] > 0) {
      AddUnlessRepeat({line.map, std::exchange(epoch, nullptr)}, starts);
    }
  }
  return starts;
}

// A pserver is believed before a trainer, which may have been replaced by one with a wrong plan.
std::vector<Start> StartsOfJob(const std::vector<RoleLines>& roles,
                               const std::vector<int64_t>& pserver_counts) {
  std::vector<Start> of_pserver;
  std::vector<Start> of_trainer;
  for (const RoleLines& role : roles) {
    if (!role.pserver && !role.is_trainer) continue;
    std::vector<Start> starts = StartsOf(role, pserver_counts);
    std::vector<Start>& longest = role.pserver ? of_pserver : of_trainer;
    if (starts.size() > longest.size()) longest = std::move(starts);
  }
  return of_pserver.empty() ? of_trainer : of_pserver;
}

// A log may begin or end at a restart, but only at one whose new map an epoch can explain.
// Otherwise one process that is started again with a wrong plan would pass for the whole job.
bool Follows(const RoleLines& role, const std::vector<Start>& own,
             const std::vector<Start>& expected) {
  const auto is_same = [](const Start& one, const Start& other) { return one.map == other.map; };
  const auto first = std::search(expected.begin(), expected.end(), own.begin(), own.end(), is_same);
  if (own.empty() || first == expected.end()) return false;
  if (first != expected.begin() && first->after == nullptr) return false;
  const auto next = first + std::ssize(own);
  if (next == expected.end()) return true;
  const EpochNote* const last_epoch = next->after;
  return last_epoch != nullptr && role.lines.back().note == *last_epoch;
}

}  // namespace

std::vector<size_t> MapsOfStarts(const std::vector<RoleLines>& roles,
                                 const std::vector<int64_t>& pserver_counts) {
  const std::vector<Start> job = StartsOfJob(roles, pserver_counts);
  if (job.size() > kMaxStarts) return {};
  std::vector<size_t> maps;
  maps.reserve(job.size());
  for (const Start& start : job) maps.push_back(start.map);
  for (const RoleLines& role : roles) {
    const std::vector<Start> own = StartsOf(role, pserver_counts);
    if (own.empty()) continue;
    if (!role.pserver && !role.is_trainer) {
      // A transpile need not be repeated for each start.
      const auto is_known = [&](const Start& each) {
        return std::ranges::count(maps, each.map) > 0;
      };
      if (std::ranges::all_of(own, is_known)) continue;
      return {};
    }
    std::vector<Start> expected;
    for (const Start& start : job) {
      if (role.pserver.value_or(0) < pserver_counts[start.map]) AddUnlessRepeat(start, expected);
    }
    if (!Follows(role, own, expected)) return {};
  }
  return maps;
}

}  // namespace blockmap

#include "transpiler/planning/replicas.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <functional>
#include <set>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "plan/plan.h"
#include "transpiler/planning/cuts.h"

namespace blockmap {
namespace {

// A pserver's share is cut so that at least this many others can take it over.
constexpr int64_t kSuccessors = 4;
// A replica goes to one of this many of the emptiest pservers.
constexpr int kCandidates = 16;
// How much it counts against a pserver that it backs the same one already, beside its own load.
constexpr double kWeightOfBacking = 0.5;
// How far above the level a pserver may stay, as a part of the level.
constexpr double kLevelTolerance = 0.01;
constexpr int kMaxLevellingRounds = 32;

// Weights are parts of the mean share of a pserver, so that those of different pools add up.
using PairWeights = absl::flat_hash_map<std::pair<int, int>, double>;

double WeightOfPair(const PairWeights& weights, int first, int second) {
  const auto found = weights.find(std::pair(first, second));
  return found == weights.end() ? 0 : found->second;
}

// Says which pservers keep a cut's owners on as many hosts as can be.
class HostRule {
 public:
  explicit HostRule(const std::vector<int>& hosts)
      : hosts_(hosts), sizes_(std::ranges::max(hosts) + 1) {
    for (const int host : hosts) ++sizes_[host];
  }

  // The fewest owners of `cut` on any host that has a pserver to spare.
  int FewestOnAHost(const Cut& cut) const {
    absl::flat_hash_map<int, int> owners;
    ForEachOwner(cut, [&](int owner) { ++owners[hosts_[owner]]; });
    if (owners.size() < sizes_.size()) return 0;
    int fewest = static_cast<int>(hosts_.size());
    for (const auto& [host, count] : owners) {
      if (count < sizes_[host]) fewest = std::min(fewest, count);
    }
    return fewest;
  }

  bool Admits(const Cut& cut, int fewest_on_a_host, int pserver) const {
    bool is_owner = false;
    int neighbours = 0;
    ForEachOwner(cut, [&](int owner) {
      is_owner |= owner == pserver;
      neighbours += hosts_[owner] == hosts_[pserver] ? 1 : 0;
    });
    return !is_owner && neighbours == fewest_on_a_host;
  }

 private:
  const std::vector<int>& hosts_;
  std::vector<int> sizes_;
};

// Rows that share their owners: part of a variable, or whole variables that stay together.
struct Span {
  int variable = 0;  // For a group, its first.
  int64_t first_row = 0;
  Cut cut;
  double row_weight = 0;
  int64_t fewest_rows = 1;   // Of each part, if it is divided.
  std::vector<int> holders;  // The other pservers that had it, in their order.

  double weight() const { return static_cast<double>(cut.rows) * row_weight; }
};

// Places the replicas of spans that are evened out together.
class ReplicaPool {
 public:
  ReplicaPool(const Replication& task, const HostRule& rule, std::deque<Span> spans,
              PairWeights& backing)
      : task_(task),
        rule_(rule),
        spans_(std::move(spans)),
        backing_(backing),
        loads_(task.hosts.size()) {
    for (const Span& span : spans_) loads_[span.cut.pserver] += span.weight();
    for (int j = 0; j < std::ssize(loads_); ++j) by_load_.emplace(loads_[j], j);
  }

  std::deque<Span> Run(int64_t successors) && {
    // Spans with holders to spare come second, and then leave those that have filled up.
    for (const bool with_choice : {false, true}) {
      for (Span& span : spans_) {
        if ((std::ssize(span.holders) >= task_.replicas) == with_choice) KeepHolders(span);
      }
    }
    for (const size_t index : DivideIncomplete(successors)) {
      while (!IsComplete(spans_[index])) Add(spans_[index], Choose(spans_[index]));
    }
    for (int round = 0; round < kMaxLevellingRounds && Level(); ++round) continue;
    return std::move(spans_);
  }

 private:
  bool IsComplete(const Span& span) const {
    return std::ssize(span.cut.replicas) == task_.replicas - 1;
  }

  void Charge(const Span& span, int pserver, double weight) {
    by_load_.erase({loads_[pserver], pserver});
    by_load_.emplace(loads_[pserver] += weight, pserver);
    backing_[std::pair(span.cut.pserver, pserver)] += weight;
  }
  void Add(Span& span, int pserver) {
    span.cut.replicas.push_back(pserver);
    Charge(span, pserver, span.weight());
  }
  void Remove(Span& span, int pserver) {
    std::erase(span.cut.replicas, pserver);
    Charge(span, pserver, -span.weight());
  }

  void KeepHolders(Span& span) {
    while (!IsComplete(span) && !span.holders.empty()) {
      const int fewest = rule_.FewestOnAHost(span.cut);
      int best = kNobody;
      for (const int holder : span.holders) {
        if (!rule_.Admits(span.cut, fewest, holder)) continue;
        if (best == kNobody || loads_[holder] < loads_[best]) best = holder;
      }
      if (best == kNobody) return;
      Add(span, best);
    }
  }

  // Returns the index of a new span, which has the last `rows` of the given one and its owners.
  size_t SplitOff(size_t index, int64_t rows) {
    Span& head = spans_[index];
    Span& tail = spans_.emplace_back(head);
    head.cut.rows -= rows;
    tail.cut.rows = rows;
    tail.first_row += head.cut.rows;
    return spans_.size() - 1;
  }

  // Returns the spans that lack replicas, the heaviest first so that the light ones fill the gaps.
  std::vector<size_t> DivideIncomplete(int64_t successors) {
    std::vector<size_t> incomplete;
    for (size_t index = 0, count = spans_.size(); index < count; ++index) {
      const Span& span = spans_[index];
      if (IsComplete(span)) continue;
      incomplete.push_back(index);
      const int64_t wanted = std::llround(span.weight() * static_cast<double>(successors));
      for (int64_t parts = std::min(wanted, span.cut.rows / span.fewest_rows); parts > 1; --parts) {
        incomplete.push_back(SplitOff(index, span.cut.rows / parts));
      }
    }
    std::ranges::stable_sort(incomplete, std::greater(),
                             [&](size_t index) { return spans_[index].weight(); });
    return incomplete;
  }

  // The best next owner among those whose load is below `load_limit`, or kNobody.
  int Choose(const Span& span, double load_limit = INFINITY) const {
    const int fewest = rule_.FewestOnAHost(span.cut);
    const std::vector<int>& holders = span.holders;
    int best = kNobody;
    double best_cost = INFINITY;
    int candidates = 0;
    for (const auto& [load, pserver] : by_load_) {
      if (load >= std::min(load_limit, best_cost) || candidates == kCandidates) break;
      if (!rule_.Admits(span.cut, fewest, pserver)) continue;
      if (std::ranges::find(holders, pserver) != holders.end()) return pserver;
      ++candidates;
      const double cost =
          load + kWeightOfBacking * WeightOfPair(backing_, span.cut.pserver, pserver);
      if (cost >= best_cost) continue;
      best = pserver;
      best_cost = cost;
    }
    return best;
  }

  // Moves all or part of the giver's replica to an emptier pserver. Returns whether it could.
  bool Relieve(int giver, size_t index) {
    const double level = task_.replicas;
    const double tolerance = level * kLevelTolerance;
    Span without_giver = spans_[index];
    std::erase(without_giver.cut.replicas, giver);
    const int taker = Choose(without_giver, loads_[giver] - 2 * tolerance);
    if (taker == kNobody) return false;
    const double gap = loads_[giver] - loads_[taker];
    // Where hosts differ in size, some pservers must stay above the level, and share what is left.
    const double wanted = loads_[taker] < level - tolerance
                              ? std::min(loads_[giver] - level, level - loads_[taker])
                              : gap / 2;
    const Span& span = spans_[index];
    if (span.weight() > wanted + tolerance && span.cut.rows >= 2 * span.fewest_rows) {
      const int64_t rows = std::clamp<int64_t>(std::llround(wanted / span.row_weight),
                                               span.fewest_rows, span.cut.rows - span.fewest_rows);
      if (static_cast<double>(rows) * span.row_weight > gap - tolerance) return false;
      index = SplitOff(index, rows);
    } else if (span.weight() > gap - tolerance) {
      return false;
    }
    Remove(spans_[index], giver);
    Add(spans_[index], taker);
    return true;
  }

  // Returns whether anything moved.
  bool Level() {
    const double tolerated = task_.replicas * (1 + kLevelTolerance);
    std::vector<std::pair<int, size_t>> excess;
    for (size_t index = 0; index < spans_.size(); ++index) {
      for (const int replica : spans_[index].cut.replicas) {
        if (loads_[replica] > tolerated) excess.emplace_back(replica, index);
      }
    }
    // A replica that is yet to be copied is free to move, so those go first.
    std::ranges::stable_sort(excess, {}, [&](const std::pair<int, size_t>& each) {
      const Span& span = spans_[each.second];
      return std::pair(std::ranges::count(span.holders, each.first), -span.weight());
    });
    bool has_moved = false;
    for (const auto& [giver, index] : excess) {
      if (loads_[giver] > tolerated) has_moved |= Relieve(giver, index);
    }
    return has_moved;
  }

  const Replication& task_;
  const HostRule& rule_;
  std::deque<Span> spans_;  // A reference into it outlives the adding of another.
  PairWeights& backing_;    // By first owner and replica.
  std::vector<double> loads_;
  std::set<std::pair<double, int>> by_load_;
};

// The spans of `variables`, cut wherever the present first owner or the earlier owners change.
std::deque<Span> SpansOf(const Replication& task, const Placement& placement,
                         const std::vector<int>& variables) {
  const int pservers = static_cast<int>(task.hosts.size());
  double share = 0;
  for (const int index : variables) {
    share += static_cast<double>(task.variables[index].elements()) / pservers;
  }
  std::deque<Span> spans;
  absl::flat_hash_map<int, size_t> span_of_group;
  for (const int index : variables) {
    const Placeable& variable = task.variables[index];
    if (variable.whole && variable.group != index) {
      Span& group = spans[span_of_group.at(variable.group)];
      group.row_weight +=
          static_cast<double>(variable.elements()) / share / static_cast<double>(group.cut.rows);
      continue;
    }
    if (variable.whole) span_of_group[index] = spans.size();
    std::vector<Cut> before = {{variable.rows, kNobody}};
    if (task.previous != nullptr) before = (*task.previous)[index];
    if (variable.whole) before = {{variable.rows, before[0].pserver, before[0].replicas}};
    const int64_t fewest = task.may_cut && !variable.whole
                               ? variable.FewestRows(task.min_block_elements)
                               : variable.rows;
    int64_t first_row = 0;
    const auto add = [&](int64_t rows, const Cut& now, const Cut& was) {
      spans.push_back({index, first_row, Cut{rows, now.pserver},
                       static_cast<double>(variable.row_elements) / share, fewest});
      ForEachOwner(was, [&](int holder) {
        if (holder == kNobody || holder >= pservers || holder == now.pserver) return;
        spans.back().holders.push_back(holder);
      });
      first_row += rows;
    };
    ForEachPairOfCuts(placement.cuts[index], before, add);
  }
  return spans;
}

// Replicas that stay keep their order. Else the first is the one that would take over least so far.
void OrderSuccession(Span& span, PairWeights& succession) {
  std::vector<int>& replicas = span.cut.replicas;
  const int first = span.cut.pserver;
  if (std::ranges::is_permutation(replicas, span.holders)) {
    replicas = span.holders;
  } else {
    std::ranges::stable_sort(replicas, {},
                             [&](int replica) { return WeightOfPair(succession, first, replica); });
  }
  succession[std::pair(first, replicas.front())] += span.weight();
}

}  // namespace

void PlaceReplicas(const Replication& task, Placement& placement) {
  if (task.replicas == 1) return;
  // The size of a hashed table is unknown, so each is evened out by itself.
  std::vector<std::vector<int>> pools(1);
  for (int index = 0; index < std::ssize(task.variables); ++index) {
    const Placeable& variable = task.variables[index];
    (variable.is_hashed && !variable.whole ? pools.emplace_back() : pools[0]).push_back(index);
  }
  const int64_t pservers = std::ssize(task.hosts);
  const int64_t successors = pservers > task.replicas ? std::min(kSuccessors, pservers - 1) : 1;
  const HostRule rule(task.hosts);
  PairWeights backing;
  PairWeights succession;
  for (size_t pool = 0; pool < pools.size(); ++pool) {
    // Different hashed tables can go to different pservers, so many need fewer cuts each.
    std::deque<Span> spans =
        ReplicaPool(task, rule, SpansOf(task, placement, pools[pool]), backing)
            .Run(pool == 0 ? successors : DivideUp(successors, std::ssize(pools) - 1));
    std::ranges::sort(spans, {},
                      [](const Span& span) { return std::pair(span.variable, span.first_row); });
    for (Span& span : spans) {
      OrderSuccession(span, succession);
      if (span.first_row == 0) placement.cuts[span.variable].clear();
      AppendCut(placement.cuts[span.variable], span.cut);
    }
  }
  for (size_t index = 0; index < task.variables.size(); ++index) {
    const Placeable& variable = task.variables[index];
    if (!variable.whole) continue;
    placement.cuts[index][0].replicas = placement.cuts[variable.group][0].replicas;
  }
}

}  // namespace blockmap

#include "transpiler/planning/adjust.h"

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>
#include <utility>

#include "transpiler/planning/cuts.h"
#include "transpiler/planning/leveller.h"

namespace blockmap {
namespace {

using Layout = std::vector<std::vector<Cut>>;
using Loads = Pool::Loads;

// How far above the level a pserver may stay.
constexpr double kMemoryMargin = 1.005;
constexpr double kTrafficMargin = 1.01;
constexpr double kAssumedTrafficMargin = 1.1;
constexpr double kMaxAssumedMoves = 1.09;  // Times the rows that memory alone would move.
// A round or a smaller block must take this much off the busiest pserver to be worth its cuts.
constexpr double kMinGain = 1.005;
constexpr int kMaxRounds = 8;

void AddLoads(const Adjustment& task, int index, const std::vector<Cut>& cuts,
              std::array<Loads, 2>& loads) {
  int64_t first = 0;
  for (const Cut& cut : cuts) {
    // The size of a hashed table is unknown, so it is spread by itself and weighs nothing here.
    if (!task.variables[index].is_hashed) {
      loads[Pool::kMemory][cut.pserver] +=
          static_cast<double>(cut.rows * task.variables[index].row_elements);
    }
    if (!task.traffic.empty()) {
      loads[Pool::kTraffic][cut.pserver] += task.traffic[index].Between(first, first + cut.rows);
    }
    first += cut.rows;
  }
}

std::array<Loads, 2> NoLoads(const Adjustment& task) {
  return {Loads(task.pservers), Loads(task.pservers)};
}

std::array<Loads, 2> LoadsOf(const Adjustment& task, const Layout& layout,
                             const std::vector<int>& variables) {
  std::array<Loads, 2> loads = NoLoads(task);
  for (const int index : variables) AddLoads(task, index, layout[index], loads);
  return loads;
}

double Peak(const Adjustment& task, const Layout& layout, Pool::Measure measure) {
  std::vector<int> all(layout.size());
  std::iota(all.begin(), all.end(), 0);
  return std::ranges::max(LoadsOf(task, layout, all)[measure]);
}

// Takes their rows from pservers that have left, and all but the largest block from each pserver
// that may have only one.
std::vector<Cut> Permitted(const std::vector<Cut>& cuts, bool one_block, int pservers) {
  std::map<int, const Cut*> largest;
  for (const Cut& cut : cuts) {
    const Cut*& known = largest[cut.pserver];
    if (known == nullptr || known->rows < cut.rows) known = &cut;
  }
  std::vector<Cut> kept;
  for (const Cut& cut : cuts) {
    const bool stays = cut.pserver < pservers && (!one_block || largest[cut.pserver] == &cut);
    AppendCut(kept, {cut.rows, stays ? cut.pserver : kNobody});
  }
  return kept;
}

double MovedRows(const std::vector<Cut>& before, const std::vector<Cut>& after) {
  int64_t moved = 0;
  ForEachOverlap(before, after,
                 [&](int64_t rows, int was, int is) { moved += was == is ? 0 : rows; });
  return static_cast<double>(moved);
}

// One range for each pserver. Those that had one keep their order, and the others are spaced among
// them, which shifts the ranges least.
std::vector<Cut> EvenRanges(const std::vector<Cut>& cuts, int64_t rows, int pservers) {
  std::vector<int> owners;
  std::vector<bool> has_range(pservers);
  for (const Cut& cut : cuts) {
    if (cut.pserver == kNobody) continue;
    owners.push_back(cut.pserver);
    has_range[cut.pserver] = true;
  }
  const int64_t others = pservers - std::ssize(owners);
  for (int64_t j = 0, added = 0; j < pservers; ++j) {
    if (has_range[j]) continue;
    owners.insert(owners.begin() + (2 * added + 1) * pservers / (2 * others), static_cast<int>(j));
    ++added;
  }
  std::vector<Cut> even;
  for (int place = 0; place < pservers; ++place) {
    AppendCut(even, {rows / pservers + (place < rows % pservers ? 1 : 0), owners[place]});
  }
  return even;
}

// The fresh layout, with each share given to the pserver that has the most of it already.
Layout Relabelled(const Adjustment& task, const Layout& before) {
  std::map<std::pair<int, int>, int64_t> shared;
  for (size_t index = 0; index < before.size(); ++index) {
    ForEachOverlap(task.fresh.cuts[index], before[index], [&](int64_t rows, int share, int owner) {
      if (owner == kNobody || owner >= task.pservers) return;
      shared[{share, owner}] += rows * task.variables[index].row_elements;
    });
  }
  std::vector<std::pair<std::pair<int, int>, int64_t>> pairs(shared.begin(), shared.end());
  std::ranges::stable_sort(pairs, std::greater(), [](const auto& pair) { return pair.second; });
  std::vector<int> owner_of(task.pservers, kNobody);
  std::vector<bool> is_taken(task.pservers);
  for (const auto& [pair, elements] : pairs) {
    if (owner_of[pair.first] != kNobody || is_taken[pair.second]) continue;
    is_taken[owner_of[pair.first] = pair.second] = true;
  }
  int next = 0;
  for (int& owner : owner_of) {
    while (next < task.pservers && is_taken[next]) ++next;
    if (owner == kNobody) is_taken[owner = next] = true;
  }
  Layout layout = task.fresh.cuts;
  for (std::vector<Cut>& cuts : layout) {
    for (Cut& cut : cuts) cut.pserver = owner_of[cut.pserver];
  }
  return layout;
}

// Moves hot rows for traffic, then cold ones for memory, for as long as that helps. Memory is the
// hard limit, so a round that costs its balance is undone.
void EvenTraffic(Pool& pool, double tolerated_traffic, double tolerated_elements,
                 double block_elements) {
  const auto peak = [](const Pool& of, Pool::Measure measure) {
    return std::ranges::max(of.loads(measure));
  };
  const double max_elements =
      std::max({peak(pool, Pool::kMemory), tolerated_elements,
                pool.Level(Pool::kMemory) * kMemoryMargin + block_elements});
  for (int round = 0; round < kMaxRounds; ++round) {
    Pool trial = pool;
    Leveller(trial, Pool::kTraffic, kTrafficMargin, tolerated_traffic).Run();
    Leveller(trial, Pool::kMemory, kMemoryMargin, tolerated_elements).Run();
    if (peak(trial, Pool::kMemory) > max_elements ||
        peak(trial, Pool::kTraffic) * kMinGain >= peak(pool, Pool::kTraffic)) {
      return;
    }
    pool = std::move(trial);
  }
}

class Adjuster {
 public:
  Adjuster(const Adjustment& task, Layout start, const std::vector<bool>& is_new,
           int64_t block_elements)
      : task_(task), layout_(std::move(start)), is_new_(is_new), block_elements_(block_elements) {}

  // Without a profile, what the fresh layout spreads by itself is spread by itself here too.
  Layout Run() && {
    const bool is_measured = !task_.traffic.empty();
    std::vector<int> alone;
    std::vector<int> dense;
    std::vector<int> tables;
    for (int index = 0; index < std::ssize(layout_); ++index) {
      const Placeable& variable = task_.variables[index];
      const bool is_table = variable.is_table && !variable.whole;
      const bool is_large =
          variable.rows / task_.pservers >= variable.FewestRows(task_.min_block_elements);
      if (is_table &&
          (variable.is_hashed || (is_large && (!is_measured || variable.one_block_per_pserver)))) {
        SpreadAlone(index);
        alone.push_back(index);
      } else {
        (is_table && !is_measured ? tables : dense).push_back(index);
      }
    }
    Spread(dense, is_measured ? alone : std::vector<int>());
    Spread(tables, dense);
    return std::move(layout_);
  }

 private:
  Member MemberFor(int index) const {
    const Placeable& variable = task_.variables[index];
    return {.rows = variable.rows,
            .row_elements = variable.row_elements,
            .fewest_rows = variable.FewestRows(block_elements_),
            .one_block_per_pserver = variable.one_block_per_pserver};
  }

  void SpreadAlone(int index) {
    std::vector<Member> members = {MemberFor(index)};
    Member& table = members[0];
    const bool is_hashed = task_.variables[index].is_hashed;
    const bool is_banded = !is_hashed && !table.one_block_per_pserver;
    if (is_banded) table.heat = AssumedHeat(table.rows);
    std::vector<int64_t> fresh_rows(task_.pservers);
    for (const Cut& cut : task_.fresh.cuts[index]) fresh_rows[cut.pserver] += cut.rows;
    // A fresh table makes up for uneven dense variables, by less than 1%.
    const int64_t max_rows =
        std::max(std::ranges::max(fresh_rows),
                 is_hashed ? 0 : (table.rows + table.rows / 100) / task_.pservers);
    std::vector<Cut>& cuts = layout_[index];
    cuts = Permitted(cuts, table.one_block_per_pserver, task_.pservers);
    if (table.one_block_per_pserver) {
      const auto fits = [&](const Cut& cut) {
        return cut.pserver != kNobody && cut.rows <= max_rows;
      };
      if (std::ssize(cuts) < task_.pservers || !std::ranges::all_of(cuts, fits)) {
        cuts = EvenRanges(cuts, table.rows, task_.pservers);
      }
      return;
    }
    const auto tolerated = static_cast<double>(max_rows * table.row_elements);
    Pool pool(members, {cuts}, NoLoads(task_));
    Leveller memory(pool, Pool::kMemory, 1, tolerated);
    memory.Adopt();
    memory.Run(is_new_);
    const std::vector<Cut> before = std::exchange(cuts, pool.CutsOf(0));
    if (!is_banded || cuts == before) return;
    // An assumption may choose which rows move, but is no reason to move many more.
    EvenTraffic(pool, pool.Level(Pool::kTraffic) * kAssumedTrafficMargin, tolerated,
                static_cast<double>(block_elements_));
    if (MovedRows(before, pool.CutsOf(0)) <= MovedRows(before, cuts) * kMaxAssumedMoves) {
      cuts = pool.CutsOf(0);
    }
  }

  // Whole variables that stay together go where most of them are.
  void AddGroup(const std::vector<int>& group, std::vector<Member>& members, Layout& cuts) const {
    Member& member = members.emplace_back(Member{.row_elements = 0});
    std::map<int, int64_t> held;
    double traffic = 0;
    for (const int index : group) {
      const Placeable& variable = task_.variables[index];
      member.row_elements += variable.elements();
      if (!task_.traffic.empty()) traffic += task_.traffic[index].total();
      for (const Cut& cut : Permitted(layout_[index], false, task_.pservers)) {
        held[cut.pserver] += cut.pserver == kNobody ? 0 : cut.rows * variable.row_elements;
      }
    }
    member.heat.Extend(1, traffic);
    const auto most = std::ranges::max_element(held, {}, [](auto each) { return each.second; });
    cuts.push_back({{1, most->first}});
  }

  // Evens out `variables` on top of those `below`, which have their places.
  void Spread(const std::vector<int>& variables, const std::vector<int>& below) {
    if (variables.empty()) return;
    std::map<int, std::vector<int>> groups;
    for (const int index : variables) {
      const Placeable& variable = task_.variables[index];
      groups[variable.whole ? variable.group : index].push_back(index);
    }
    std::vector<Member> members;
    Layout cuts;
    for (const auto& [first, group] : groups) {
      if (task_.variables[first].whole) {
        AddGroup(group, members, cuts);
        continue;
      }
      Member& member = members.emplace_back(MemberFor(first));
      if (!task_.traffic.empty()) member.heat = task_.traffic[first];
      cuts.push_back(Permitted(layout_[first], member.one_block_per_pserver, task_.pservers));
    }
    std::array<Loads, 2> fresh = LoadsOf(task_, task_.fresh.cuts, below);
    for (const int index : variables) AddLoads(task_, index, task_.fresh.cuts[index], fresh);
    const double tolerated = std::ranges::max(fresh[Pool::kMemory]);

    Pool pool(members, cuts, LoadsOf(task_, layout_, below));
    Leveller memory(pool, Pool::kMemory, kMemoryMargin, tolerated);
    memory.Adopt();
    memory.Run(is_new_);
    if (!task_.traffic.empty()) {
      EvenTraffic(pool, 0, tolerated, static_cast<double>(block_elements_));
    }
    for (int member = 0; const auto& [first, group] : groups) {
      const std::vector<Cut> result = pool.CutsOf(member++);
      for (const int index : group) {
        layout_[index] = result;
        if (task_.variables[index].whole) layout_[index][0].rows = task_.variables[index].rows;
      }
    }
  }

  const Adjustment& task_;
  Layout layout_;
  const std::vector<bool>& is_new_;
  const int64_t block_elements_;
};

// The hottest rows of a table may be a pserver's share in less than a block. Balance is the
// promise, so blocks get smaller where that alone keeps it.
Layout AdjustFrom(const Adjustment& task, const Layout& start, const std::vector<bool>& is_new) {
  Layout best = Adjuster(task, start, is_new, task.min_block_elements).Run();
  double total = 0;
  for (const Heat& heat : task.traffic) total += heat.total();
  double least = total / task.pservers;
  for (size_t index = 0; index < task.traffic.size(); ++index) {
    const Heat& heat = task.traffic[index];
    least = std::max(least, task.variables[index].whole ? heat.total() : heat.HottestRow());
  }
  const double goal = least * kTrafficMargin * kTrafficMargin;
  double busiest = Peak(task, best, Pool::kTraffic);
  for (int64_t block = task.min_block_elements / 4; block > 0 && busiest > goal; block /= 4) {
    Layout finer = Adjuster(task, start, is_new, block).Run();
    if (const double load = Peak(task, finer, Pool::kTraffic); load * kMinGain < busiest) {
      best = std::move(finer);
      busiest = load;
    }
  }
  return best;
}

}  // namespace

Placement Adjust(const Adjustment& task, const Inheritance* previous) {
  Placement placement;
  if (previous == nullptr) {
    placement.cuts = AdjustFrom(task, task.fresh.cuts, {});
  } else {
    placement.cuts = AdjustFrom(task, previous->cuts, previous->is_new);
    // Whole variables and wide rows can pack so that no single move helps.
    const double fresh = Peak(task, task.fresh.cuts, Pool::kMemory);
    if (Peak(task, placement.cuts, Pool::kMemory) >
        fresh + std::max(fresh / 100, 2 * static_cast<double>(task.min_block_elements))) {
      placement.cuts = AdjustFrom(task, Relabelled(task, previous->cuts), {});
    }
  }
  // The fresh layout's own bound holds only where each table is spread as it spreads them.
  placement.lower_bound_elements = std::min(
      task.fresh.lower_bound_elements,
      LowerBound(task.variables, std::vector(task.variables.size(), true), task.pservers, 1));
  return placement;
}

}  // namespace blockmap

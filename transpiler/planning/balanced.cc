// Dense variables are poured onto the emptiest pservers up to a common level, so most stay in one
// piece. Small tables follow in the same way. Each large table is then striped over all pservers.
#include <algorithm>
#include <functional>
#include <map>
#include <numeric>
#include <queue>
#include <tuple>

#include "transpiler/planning/placement.h"

namespace blockmap {
namespace {

constexpr int64_t kBalancedFromElements = 1'000'000;  // A pserver.
// The promise is 1%. These are the parts of it spent on fewer cuts, and on letting a table make up
// for what the dense variables left uneven.
constexpr int64_t kUncutSlackPerMille = 2;
constexpr int64_t kTableSlackPerMille = 9;

class Balancer {
 public:
  Balancer(const std::vector<Placeable>& variables, int pservers, int64_t min_block_elements)
      : variables_(variables),
        pservers_(pservers),
        min_block_(min_block_elements),
        loads_(pservers) {
    placement_.cuts.resize(variables.size());
  }

  Placement Run() && {
    std::vector<bool> dense;
    std::vector<bool> small_tables;
    std::vector<bool> poured;
    for (const Placeable& variable : variables_) {
      const bool is_table = variable.is_table && !variable.whole;
      dense.push_back(!is_table);
      small_tables.push_back(is_table &&
                             variable.rows / pservers_ < variable.FewestRows(min_block_));
      poured.push_back(dense.back() || small_tables.back());
    }
    Pour(dense, LowerBound(variables_, dense, pservers_, min_block_));
    int64_t bound = LowerBound(variables_, poured, pservers_, min_block_);
    Pour(small_tables, bound);
    int first_owner = 0;
    for (size_t index = 0; index < variables_.size(); ++index) {
      if (poured[index]) continue;
      const Placeable& table = variables_[index];
      Stripe(index, Shares(table), first_owner++ % pservers_);
      bound +=
          std::max(table.FewestRows(min_block_), table.rows - (pservers_ - 1) * MaxRows(table)) *
          table.row_elements;
    }
    const std::vector<bool> all(variables_.size(), true);
    placement_.lower_bound_elements =
        std::max(bound, LowerBound(variables_, all, pservers_, min_block_));
    return std::move(placement_);
  }

 private:
  using Emptiest = std::priority_queue<std::pair<int64_t, int>,
                                       std::vector<std::pair<int64_t, int>>, std::greater<>>;

  struct Item {
    size_t variable;   // For a group, its first.
    int64_t elements;  // For a group, of all.
    int64_t grain;     // Its smallest possible block.
  };

  // Coarse items go first, so that finer ones fill the gaps they leave. Small variables go before
  // the finely divisible ones, which spreads their number too.
  std::vector<Item> ItemsInOrder(const std::vector<bool>& chosen, int64_t slack) const {
    std::vector<Item> items;
    std::vector<size_t> item_of_group(variables_.size());
    for (size_t index = 0; index < variables_.size(); ++index) {
      const Placeable& variable = variables_[index];
      if (!chosen[index]) continue;
      if (variable.whole && static_cast<size_t>(variable.group) != index) {
        Item& group = items[item_of_group[variable.group]];
        group.grain = group.elements += variable.elements();
        continue;
      }
      item_of_group[index] = items.size();
      const int64_t fewest = variable.FewestRows(min_block_);
      const bool cuttable = !variable.whole && variable.rows >= 2 * fewest;
      items.push_back({index, variable.elements(),
                       (cuttable ? fewest : variable.rows) * variable.row_elements});
    }
    std::ranges::stable_sort(items, std::greater(), [slack](const Item& item) {
      return std::tuple(std::max(item.grain, slack), item.grain == item.elements, item.elements);
    });
    return items;
  }

  void Pour(const std::vector<bool>& chosen, int64_t level) {
    Emptiest emptiest;
    for (int j = 0; j < pservers_; ++j) emptiest.emplace(loads_[j], j);
    const auto add = [&](int64_t elements) {
      const int j = emptiest.top().second;
      emptiest.pop();
      emptiest.emplace(loads_[j] += elements, j);
      return j;
    };
    const int64_t slack = level * kUncutSlackPerMille / 1000;
    for (const Item& item : ItemsInOrder(chosen, slack)) {
      const Placeable& variable = variables_[item.variable];
      std::vector<Cut>& cuts = placement_.cuts[item.variable];
      if (item.grain == item.elements) {
        cuts.push_back({variable.rows, add(item.elements)});
        continue;
      }
      const int64_t fewest = variable.FewestRows(min_block_);
      std::map<int, int64_t> rows_of;
      for (int64_t left = variable.rows; left > 0;) {
        const auto [load, j] = emptiest.top();
        const int64_t least = rows_of.contains(j) ? 1 : fewest;
        int64_t rows = std::max((level - load) / variable.row_elements, least);
        if (left <= (level + slack - load) / variable.row_elements || left < least + fewest) {
          rows = left;
        } else {
          rows = std::min(rows, left - fewest);  // What is left must make a block too.
        }
        rows_of[add(rows * variable.row_elements)] += rows;
        left -= rows;
      }
      for (const auto& [j, rows] : rows_of) cuts.push_back({rows, j});
    }
    for (size_t index = 0; index < variables_.size(); ++index) {
      const Placeable& variable = variables_[index];
      if (chosen[index] && placement_.cuts[index].empty()) {
        placement_.cuts[index].push_back(
            {variable.rows, placement_.cuts[variable.group][0].pserver});
      }
    }
  }

  int64_t MaxRows(const Placeable& table) const {
    return std::max(DivideUp(table.rows, pservers_),
                    table.rows * (1000 + kTableSlackPerMille) / 1000 / pservers_);
  }

  // The table's rows for each pserver: nearly even, with a few more for the emptier ones.
  std::vector<int64_t> Shares(const Placeable& table) {
    const int64_t fewest = table.FewestRows(min_block_);
    const int64_t most = MaxRows(table);
    std::vector<int64_t> shares(pservers_);
    const auto fill_to = [&](int64_t level) {
      for (int j = 0; j < pservers_; ++j) {
        shares[j] = std::clamp((level - loads_[j]) / table.row_elements, fewest, most);
      }
      return std::reduce(shares.begin(), shares.end());
    };
    int64_t low = 0;  // The highest level known not to take more rows than there are.
    int64_t high = *std::ranges::max_element(loads_) + table.elements();
    while (low < high) {
      const int64_t middle = high - (high - low) / 2;
      if (fill_to(middle) <= table.rows) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    int64_t left = table.rows - fill_to(low);
    for (int j = 0; j < pservers_; ++j) {
      const bool next_to_grow =
          shares[j] < most && (low + 1 - loads_[j]) / table.row_elements > shares[j];
      if (left > 0 && next_to_grow) {
        ++shares[j];
        --left;
      }
      loads_[j] += shares[j] * table.row_elements;
    }
    return shares;
  }

  // Low ids are often the hot ones, so the first bands are narrow and each is twice the one before.
  // Bands run over the pservers in alternate directions, since a band's first stripe is its
  // hottest.
  void Stripe(size_t index, std::vector<int64_t> shares, int first_owner) {
    const Placeable& table = variables_[index];
    std::vector<Cut>& cuts = placement_.cuts[index];
    int64_t stripe =
        table.one_block_per_pserver || table.is_hashed ? table.rows : table.FewestRows(min_block_);
    int64_t left = table.rows;
    for (int band = 0; left > 0; ++band) {
      for (int step = 0; step < pservers_; ++step) {
        const int j = (first_owner + (band % 2 == 0 ? step : pservers_ - 1 - step)) % pservers_;
        const int64_t rows = shares[j] < 2 * stripe ? shares[j] : stripe;
        if (rows == 0) continue;
        if (cuts.empty() || cuts.back().pserver != j) cuts.push_back({0, j});
        cuts.back().rows += rows;
        shares[j] -= rows;
        left -= rows;
      }
      if (band > 0) stripe *= 2;
    }
  }

  const std::vector<Placeable>& variables_;
  const int pservers_;
  const int64_t min_block_;
  std::vector<int64_t> loads_;
  Placement placement_;
};

int64_t Fullest(const std::vector<Placeable>& variables, const Placement& placement, int pservers) {
  std::vector<int64_t> loads(pservers, 0);
  for (size_t index = 0; index < variables.size(); ++index) {
    for (const Cut& cut : placement.cuts[index]) {
      loads[cut.pserver] += cut.rows * variables[index].row_elements;
    }
  }
  return *std::ranges::max_element(loads);
}

}  // namespace

Placement PlaceBalanced(const std::vector<Placeable>& variables, int pservers,
                        int64_t min_block_elements) {
  Placement best = Balancer(variables, pservers, min_block_elements).Run();
  int64_t total = 0;
  for (const Placeable& variable : variables) total += variable.elements();
  const int64_t mean = total / pservers;
  if (mean < kBalancedFromElements || min_block_elements > mean / 100) return best;

  // A variable of just under two blocks cannot be cut, and alone can cost 1.6% of a million.
  // Balance is the promise, so blocks get smaller where that alone keeps it.
  const int64_t bound = LowerBound(variables, std::vector(variables.size(), true), pservers, 1);
  const int64_t goal = bound + (bound - 1) / 100 - 1;
  const int64_t smallest = std::max<int64_t>(1, min_block_elements / 8);
  int64_t fullest = Fullest(variables, best, pservers);
  for (int64_t block = min_block_elements / 2; block >= smallest && fullest > goal; block /= 2) {
    Placement finer = Balancer(variables, pservers, block).Run();
    if (const int64_t load = Fullest(variables, finer, pservers); load < fullest) {
      best = std::move(finer);
      fullest = load;
    }
  }
  return best;
}

}  // namespace blockmap

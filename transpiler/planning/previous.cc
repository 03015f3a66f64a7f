#include "transpiler/planning/previous.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/plan.h"
#include "transpiler/planning/cuts.h"

namespace blockmap {
namespace {

// For each earlier pserver its index now, or the count of pservers if it has left.
std::vector<int> MatchPservers(const BlockMap& previous, const BlockMap& map,
                               PserverMatching matching, std::vector<bool>& is_new) {
  const int count = static_cast<int>(map.pservers.size());
  absl::flat_hash_map<absl::string_view, int> index_of;
  if (matching == PserverMatching::kByEndpoint) {
    for (int j = 0; j < count; ++j) index_of[map.pservers[j]] = j;
  }
  is_new.assign(count, true);
  std::vector<int> successors;
  for (const std::string& endpoint : previous.pservers) {
    const auto found = index_of.find(endpoint);
    const bool stays = found != index_of.end() && is_new[found->second];
    successors.push_back(stays ? found->second : count);
    if (stays) is_new[found->second] = false;
  }
  int next = 0;
  for (int& successor : successors) {
    while (next < count && !is_new[next]) ++next;
    if (successor == count && next < count) is_new[successor = next] = false;
  }
  return successors;
}

bool IsTiled(const Variable& variable) {
  int64_t end = 0;
  for (const Block& block : variable.blocks) {
    if (block.offset_elements != end || block.size_elements == 0 || variable.elements() == 0 ||
        block.size_elements % variable.row_elements() != 0) {
      return false;
    }
    end += block.size_elements;
  }
  return end == variable.elements();
}

bool HaveLikeRows(const Variable& a, const Variable& b) {
  return a.dtype == b.dtype && a.hashing.has_value() == b.hashing.has_value() &&
         a.shape.size() == b.shape.size() &&
         (a.shape.empty() || std::equal(a.shape.begin() + 1, a.shape.end(), b.shape.begin() + 1));
}

}  // namespace

absl::StatusOr<Inheritance> Inherit(const BlockMap& earlier, absl::string_view earlier_name,
                                    PserverMatching matching, const BlockMap& map) {
  absl::flat_hash_map<absl::string_view, const Variable*> by_name;
  for (const Variable& variable : earlier.variables) {
    if (!IsTiled(variable)) {
      return BadInput("the blocks of ", Quote(variable.name), " in ", earlier_name,
                      " do not tile it in whole rows; give a map as transpile wrote it");
    }
    by_name[variable.name] = &variable;
  }
  Inheritance inheritance = {.had_profile = earlier.lower_bound_traffic_bytes > 0};
  const std::vector<int> successors = MatchPservers(earlier, map, matching, inheritance.is_new);
  for (const Variable& variable : map.variables) {
    std::vector<Cut>& cuts = inheritance.cuts.emplace_back();
    std::vector<Cut>& copies = inheritance.copies.emplace_back();
    int64_t left = variable.elements() / variable.row_elements();
    const auto found = by_name.find(variable.name);
    if (found != by_name.end() && HaveLikeRows(*found->second, variable)) {
      for (const Block& block : found->second->blocks) {
        const int64_t rows = std::min(left, block.size_elements / variable.row_elements());
        Cut cut = {rows, successors[block.pserver]};
        AppendCut(cuts, cut);
        for (const int replica : block.replicas) cut.replicas.push_back(successors[replica]);
        AppendCut(copies, cut);
        left -= rows;
      }
    }
    AppendCut(cuts, {left, kNobody});
    AppendCut(copies, {left, kNobody});
  }
  return inheritance;
}

std::string DescribeMoves(const Inheritance& before, const Placement& after, const BlockMap& map) {
  int64_t total = 0;
  int64_t moved = 0;
  int64_t added = 0;
  std::vector<std::string> clauses;
  for (size_t index = 0; index < map.variables.size(); ++index) {
    const Variable& variable = map.variables[index];
    int64_t moved_rows = 0;
    int64_t added_rows = 0;
    const auto count = [&](int64_t rows, const Cut& was, const Cut& is) {
      ForEachOwner(is, [&](int owner) {
        if (owner == was.pserver || std::ranges::count(was.replicas, owner) > 0) return;
        (was.pserver == kNobody ? added_rows : moved_rows) += rows;
      });
    };
    ForEachPairOfCuts(before.copies[index], after.cuts[index], count);
    if (variable.hashing) {
      clauses.push_back(absl::StrCat(moved_rows, " of the ", Hashing::kShards * map.replicas,
                                     " shards of ", Quote(variable.name), " move"));
      continue;
    }
    const int64_t row_bytes = variable.row_elements() * variable.element_bytes();
    total += variable.elements() * variable.element_bytes() * map.replicas;
    moved += moved_rows * row_bytes;
    added += added_rows * row_bytes;
  }
  if (total > 0) {
    clauses.insert(clauses.begin(),
                   absl::StrFormat(
                       "%s of %s of parameters move (%.2f%%)%s", BytesText(moved), BytesText(total),
                       100 * static_cast<double>(moved) / static_cast<double>(total),
                       added > 0 ? absl::StrCat(" and ", BytesText(added), " are new") : ""));
  }
  return absl::StrCat("since the previous map, ", map.replicas > 1 ? "counting each replica, " : "",
                      absl::StrJoin(clauses, "; "));
}

}  // namespace blockmap

#include "transpiler/report/owner_changes.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "plan/plan.h"

namespace blockmap {
namespace {

bool HaveSameOwners(const Block& a, const Block& b) {
  return a.pserver == b.pserver && a.replicas == b.replicas;
}

}  // namespace

std::vector<int> OwnerChange::NewOwners() const {
  absl::flat_hash_set<int> known;
  ForEachOwner(*before, [&](int owner) { known.insert(owner); });
  std::vector<int> owners;
  ForEachOwner(*after, [&](int owner) {
    if (!known.contains(owner)) owners.push_back(owner);
  });
  return owners;
}

std::vector<const Block*> BlocksByOffset(const Variable& variable) {
  std::vector<const Block*> blocks;
  blocks.reserve(variable.blocks.size());
  for (const Block& block : variable.blocks) blocks.push_back(&block);
  if (!std::ranges::is_sorted(blocks, {}, &Block::offset_elements)) {
    std::ranges::stable_sort(blocks, {}, &Block::offset_elements);
  }
  return blocks;
}

std::vector<OwnerChange> OwnerChanges(const Variable& before, const Variable& after) {
  const auto end_of = [](const auto& range) { return range.offset_elements + range.size_elements; };
  const std::vector<const Block*> old_blocks = BlocksByOffset(before);
  const std::vector<const Block*> new_blocks = BlocksByOffset(after);
  std::vector<OwnerChange> changes;
  auto from = old_blocks.begin();
  auto to = new_blocks.begin();
  while (from != old_blocks.end() && to != new_blocks.end()) {
    const Block& was = **from;
    const Block& is = **to;
    ++(end_of(was) <= end_of(is) ? from : to);
    const int64_t start = std::max(was.offset_elements, is.offset_elements);
    const int64_t size = std::min(end_of(was), end_of(is)) - start;
    if (size <= 0 || HaveSameOwners(was, is)) continue;
    if (!changes.empty() && end_of(changes.back()) == start &&
        HaveSameOwners(*changes.back().before, was) && HaveSameOwners(*changes.back().after, is)) {
      changes.back().size_elements += size;
    } else {
      changes.push_back({start, size, &was, &is});
    }
  }
  return changes;
}

}  // namespace blockmap

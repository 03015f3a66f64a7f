// Checks a block map by itself, and gives the checks of programs their ways into it.
#pragma once

#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/string_view.h"
#include "blockmap/block_map.h"
#include "transpiler/verify/faults.h"

namespace blockmap::verify {

struct VariableEntry {
  const Variable* variable = nullptr;
  const Persistable* persistable = nullptr;
  std::vector<const Persistable*> state;
};

struct BlockEntry {
  const Block* block = nullptr;
  int variable = 0;  // An index into MapIndex::variables.
};

// Points into a sound map, which outlives it.
struct MapIndex {
  const BlockMap* map = nullptr;
  std::vector<VariableEntry> variables;     // In the map's order.
  std::vector<BlockEntry> blocks;           // By id.
  std::vector<std::vector<int64_t>> owned;  // The block ids of each pserver, replicas included.
  absl::flat_hash_map<absl::string_view, int> variable_named;
  absl::flat_hash_map<absl::string_view, int64_t> block_named;
  absl::flat_hash_map<absl::string_view, const Persistable*> persistable_named;

  const Variable& VariableOf(int64_t block) const {
    return *variables[blocks[block].variable].variable;
  }
  const Persistable* FindPersistable(absl::string_view name) const {
    const auto found = persistable_named.find(name);
    return found == persistable_named.end() ? nullptr : found->second;
  }
};

// Nothing if the map has a fault: programs cannot be judged against such a map. `faults` is empty
// on entry.
std::optional<MapIndex> VerifyMap(const BlockMap& map, Faults& faults);

}  // namespace blockmap::verify

#include "runtime/memory/arenas.h"

#include <algorithm>

#include "base/round_up.h"
#include "runtime/memory/mapping.h"

namespace blockmap {
namespace {

// Smaller blocks are copied, which keeps a trainer's mappings far below the kernel's limit.
constexpr int64_t kMinMappedBytes = int64_t{1} << 20;
// Only pages that a step touches take memory. More rows than this go over the link.
constexpr int64_t kMaxRowBytes = int64_t{64} << 20;

}  // namespace

int64_t MaxKeys(const Variable& table) {
  return (int64_t{1} << 30) / (8 + table.row_elements() * table.element_bytes());
}

int BlockIndexAt(const Variable& variable, int64_t offset_elements) {
  const auto after =
      std::ranges::upper_bound(variable.blocks, offset_elements, {}, &Block::offset_elements);
  return static_cast<int>(after - variable.blocks.begin()) - 1;
}

bool OwnedBlock::is_page_congruent() const { return bytes() >= kMinMappedBytes; }

std::optional<int> PserverArena::Find(int64_t id) const {
  const auto found = std::ranges::lower_bound(ids, id);
  if (found == ids.end() || *found != id) return std::nullopt;
  return static_cast<int>(found - ids.begin());
}

std::vector<PserverArena> PserverArenas(const BlockMap& map) {
  std::vector<PserverArena> arenas(map.pservers.size());
  const int64_t page = PageBytes();
  for (int index = 0; index < std::ssize(map.variables); ++index) {
    const Variable& variable = map.variables[index];
    const auto add = [&](const Block& block, PserverArena& arena) {
      OwnedBlock owned{&variable, &block, index, variable.element_bytes(), variable.row_elements()};
      if (!variable.pull_rows) {
        owned.arena_offset = owned.is_page_congruent()
                                 ? RoundUp(arena.bytes, page) + owned.offset_bytes() % page
                                 : RoundUp(arena.bytes, kCacheLineBytes);
        arena.bytes = owned.arena_offset + owned.bytes();
      }
      arena.blocks.push_back(owned);
      arena.ids.push_back(block.id);
    };
    for (const Block& block : variable.blocks) {
      add(block, arenas[block.pserver]);
      for (const int replica : block.replicas) add(block, arenas[replica]);
    }
  }
  return arenas;
}

TrainerArena::TrainerArena(const BlockMap& map) {
  const int64_t page = PageBytes();
  for (const Variable& variable : map.variables) {
    const int64_t size = variable.elements() * variable.element_bytes();
    const int64_t start = RoundUp(bytes, size >= kMinMappedBytes ? page : kCacheLineBytes);
    offsets.push_back(variable.pull_rows ? kNowhere : start);
    if (!variable.pull_rows) bytes = start + size;
  }
  bytes = RoundUp(bytes, page);
  shared_bytes = 2 * bytes;
  dense_bytes = map.mode == Mode::kAsync ? shared_bytes : bytes;
  for (const Variable& variable : map.variables) {
    const int64_t size =
        variable.hashing ? kMaxRowBytes
                         : std::min(variable.elements() * variable.element_bytes(), kMaxRowBytes);
    const bool has_rows = variable.pull_rows || variable.push_rows;
    row_rooms.push_back({shared_bytes, has_rows ? RoundUp(size, page) : 0});
    shared_bytes += 2 * row_rooms.back().bytes;
  }
}

}  // namespace blockmap

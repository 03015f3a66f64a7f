#include <limits>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "base/hash.h"
#include "transpiler/fluid/emit.h"

namespace blockmap::fluid {
namespace {

template <typename Visit>
void ForEachOp(Program& program, const Visit& visit) {
  for (OpBlock& block : program.blocks) std::ranges::for_each(block.ops, visit);
}

bool IsRandom(const Op& op) { return op.FindAttr("seed") != nullptr; }

// Gives every variable or block a seed of its own, and the same one each time that it asks.
class Seeds {
 public:
  void Reseed(Op& op) {
    // Never 0, which asks stock for a new seed in every process, nor its generator's modulus.
    constexpr int32_t kSeeds = std::numeric_limits<int32_t>::max() - 1;
    const std::string& name = op.Output("Out");
    const uint64_t hash = SequenceHash().Add(op.GetInt("seed")).Add(name).value();
    auto seed = static_cast<int32_t>(1 + hash % kSeeds);
    while (users_.try_emplace(seed, name).first->second != name) seed = 1 + seed % kSeeds;
    op.SetAttr(IntAttr("seed", seed));
  }

 private:
  absl::flat_hash_map<int32_t, std::string> users_;
};

void SpellForStock(Op& op) {
  std::erase_if(op.attrs,
                [](const Attr& attr) { return absl::StartsWith(attr->name(), "blockmap_"); });
  if (op.type != "truncated_gaussian_random") return;
  // The one initializer whose shape may not be LONGS.
  const Shape shape = op.GetInts("shape");
  op.SetAttr(IntsAttr("shape", std::vector<int32_t>(shape.begin(), shape.end())));
}

}  // namespace

void SettleInitializers(const BlockMap& map, Program& trainer_startup,
                        std::vector<PserverShare>& shares) {
  absl::flat_hash_map<std::string, int64_t> processes_drawing;
  ForEachOp(trainer_startup, [&](const Op& op) {
    if (IsRandom(op)) processes_drawing[op.Output("Out")] += map.trainers;
  });
  for (PserverShare& share : shares) {
    ForEachOp(share.programs.startup, [&](const Op& op) {
      if (IsRandom(op)) ++processes_drawing[op.Output("Out")];
    });
  }
  Seeds seeds;
  const auto settle = [&](Op& op) {
    const bool is_seeded = op.GetInt("seed") != 0;
    const bool is_part = op.FindAttr("blockmap_variable") != nullptr &&
                         op.GetString("blockmap_variable") != op.Output("Out");
    if (IsRandom(op) && (is_seeded ? is_part : processes_drawing[op.Output("Out")] > 1)) {
      seeds.Reseed(op);
    }
    SpellForStock(op);
  };
  ForEachOp(trainer_startup, settle);
  for (PserverShare& share : shares) ForEachOp(share.programs.startup, settle);
}

}  // namespace blockmap::fluid

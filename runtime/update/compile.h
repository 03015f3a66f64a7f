// A pserver's program as stages of kernels.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/executor/executor.h"
#include "runtime/memory/arenas.h"
#include "runtime/memory/mapping.h"
#include "runtime/update/lowering.h"

namespace blockmap::update {

// Either an op on numbers, or the setting of an instruction's constants.
struct Action {
  BoundOp op;
  Formula formula;
  double* constants = nullptr;
};

struct Total {
  int64_t id = 0;  // The same on every pserver.
  // A block and its replicas are added up on several pservers, and must count once. So there is a
  // sum for each set of owners, which all of them name by its first block.
  struct Part {
    const Block* first_block;
    int sum;  // The index by which instructions name it.
  };
  std::vector<Part> parts;
  Tensor* value = nullptr;
};

struct Stage {
  std::vector<Action> actions;  // In the program's order, before any of the stage's passes.
  // The sums that are complete once the stage's passes have run. The last stage has none.
  std::vector<Total> totals;
  int64_t number = 0;    // The same on every pserver.
  int participants = 0;  // 0 if no other pserver has a part in the totals.
};

struct Compiled {
  std::vector<Stage> stages;
  std::vector<std::vector<BlockPass>> passes;  // By block, in order of stage.
  // By block: the numbers that count its own optimizer's steps, such as beta powers.
  std::vector<std::vector<Tensor*>> counters;
  int sum_count = 0;
  std::vector<std::string> received_scalars;
  Mapping spills;
};

const LoweringTable& Lowerings();

// `scope` holds the persistables at their final addresses. Without `allocate`, the result only
// shows that the program can run.
absl::StatusOr<Compiled> Compile(const BlockMap& map, const PserverArena& arena,
                                 const Program& program, uint64_t seed, bool allocate,
                                 Scope& scope);

}  // namespace blockmap::update

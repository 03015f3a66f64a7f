// Checks the programs of a fluid-1.8 plan against the rules of stock Paddle's runtime.
#pragma once

#include <vector>

#include "plan/plan.h"
#include "transpiler/verify/map_index.h"

namespace blockmap::verify {

struct Message {
  static constexpr int64_t kNoBlock = -1;

  const Var* var = nullptr;  // As its trainer declares it.
  int rank = 0;
  int64_t block = kNoBlock;  // The block whose gradient it is.
};

// What trainers ask of one pserver in a step.
struct Traffic {
  std::vector<Message> sent;     // By rank, then in the order of sending.
  std::vector<Message> fetched;  // Besides blocks.
};

// Returns each pserver's traffic, which points into `plan`.
std::vector<Traffic> VerifyFluidTrainers(const Plan& plan, const MapIndex& map, Faults& faults);

void VerifyFluidPservers(const Plan& plan, const MapIndex& map, const std::vector<Traffic>& traffic,
                         Faults& faults);

}  // namespace blockmap::verify

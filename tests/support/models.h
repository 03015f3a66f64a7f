// Training programs made to measure, for sizes and mixes that no fixture has.
#pragma once

#include <string>
#include <vector>

#include "plan/plan.h"

namespace blockmap::test {

struct ParameterSpec {
  std::string name;
  Shape shape;
  std::string optimizer = "sgd";  // Or momentum, lars_momentum, adam, lamb, or any unknown type.
  bool is_table = false;          // Looked up, with a sparse gradient. It must be a matrix.
  bool decays = false;            // L2, as separate ops.
  float initial_value = 0;        // 0 means random.
};

enum class Clip { kNone, kByNorm, kByGlobalNorm };

struct ModelSpec {
  std::vector<ParameterSpec> parameters;
  Clip clip = Clip::kNone;
  bool scheduled = false;  // The rate follows a step counter.
};

// Each parameter adds a term to a mean loss. The ops are Paddle 1.8's, without op roles.
ProgramPair ModelPrograms(const ModelSpec& spec);

}  // namespace blockmap::test

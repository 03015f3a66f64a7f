// Finds the learning rates of a step, for the log.
#pragma once

#include <span>
#include <vector>

#include "runtime/update/round.h"

namespace blockmap::server {

class StepRates {
 public:
  // `shard` must outlive it.
  explicit StepRates(const update::Shard& shard);

  // Once `parts` have been applied: the distinct rates that this pserver knows, the optimizers'
  // before the tables' own. Empty if it updated nothing. They hold until the next call.
  std::span<const double> After(std::span<const update::Contribution* const> parts);

 private:
  void Add(double rate);

  const update::Shard& shard_;
  std::vector<size_t> pushed_;  // Rates that trainers push, as indexes of their scalars.
  std::vector<double> rates_;
};

}  // namespace blockmap::server

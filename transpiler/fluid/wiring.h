// What travels between trainers and pservers, and under which names. Both sides are emitted from
// it.
#pragma once

#include <string>
#include <vector>

#include "transpiler/passes/passes.h"

namespace blockmap::fluid {

// What one pserver expects of trainers in a step, besides the gradients of its blocks.
struct Expectation {
  bool steps = false;  // It has ops to run. Trainers never wait for one that has none.
  // In async mode the token starts the update. In sync mode it is sent and fetched back where
  // nothing else is sure to be: stock's barriers count on a send and a recv having waited first.
  bool token = false;
  std::vector<Var> scalars;  // The fed values that its update reads.
};

class Wiring {
 public:
  // `names` and the model's map outlive this object.
  Wiring(const NameMaker& names, const Model& model, const std::vector<PserverShare>& shares);

  const NameMaker& names() const { return names_; }
  const BlockMap& map() const { return map_; }
  bool sync() const { return map_.mode == Mode::kSync; }
  const Expectation& of(int pserver) const { return expectations_[pserver]; }

  // Each of these is declared alike by the trainer that sends it and the pserver that gets it.
  Var Gradient(const Variable& variable, const Block& block, int rank) const;
  Var Scalar(const Var& fed, int rank) const;
  Var Token(int rank) const;

  // In sync mode all trainers feed the same settings, and the first one's are used.
  bool SendsScalars(int rank) const { return !sync() || rank == 0; }

 private:
  std::string SentName(const std::string& name, int rank) const;

  const NameMaker& names_;
  const BlockMap& map_;
  std::vector<Expectation> expectations_;
};

DataType TypeOf(const Variable& variable);

// The number of rows in each block.
std::vector<int64_t> BlockRows(const Variable& variable);

}  // namespace blockmap::fluid

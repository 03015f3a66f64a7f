// Spells the ops that this target adds to the user's.
#pragma once

#include <string>
#include <vector>

#include "plan/program/program.h"

namespace blockmap::fluid {

// Appends to a block, or to a list of ops that will be inserted into one.
class OpWriter {
 public:
  OpWriter(std::vector<Op>& ops, std::vector<Var>& vars) : ops_(ops), vars_(vars) {}
  explicit OpWriter(OpBlock& block) : OpWriter(block.ops, block.vars) {}

  // Returns the variable's name.
  std::string Declare(Var var);

  // An op with the one output slot `Out`. The result is valid until the next op is added.
  Op& Add(std::string type, std::vector<Slot> inputs, std::vector<std::string> out,
          std::vector<Attr> attrs = {});
  // An op that talks to pservers. Stock needs both slots even when they are empty.
  void AddRpc(std::string type, std::vector<std::string> in, std::vector<std::string> out,
              Attr endpoints, int rank);

  // Declares a tensor, fills it with `value`, and returns its name.
  std::string Constant(std::string name, DataType dtype, const Shape& shape, double value);

 private:
  std::vector<Op>& ops_;
  std::vector<Var>& vars_;
};

}  // namespace blockmap::fluid

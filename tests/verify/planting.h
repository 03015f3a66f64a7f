// Small edits of a plan, and the check that the verifier names each.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

#include "tests/support/plans.h"
#include "transpiler/verify/verify.h"

namespace blockmap::test {

// Adam under a global-norm clip, with `w` split and `table` pulled by rows.
inline const Plan& Clipped() {
  static const Plan kPlan = RealPlan("global_norm_sparse_l2", 3);
  return kPlan;
}

// Expects that `plan` is sound, and that after `plant` one of its faults matches `pattern`. The
// plan is stamped again, as it would be if a pass had made the mistake.
inline void ExpectFault(Plan plan, const std::string& pattern,
                        const std::function<void(Plan&)>& plant) {
  SCOPED_TRACE(pattern);
  ASSERT_THAT(Verify(plan), ::testing::IsEmpty());
  plant(plan);
  StampPlan(plan);
  EXPECT_THAT(Verify(plan), ::testing::Contains(::testing::ContainsRegex(pattern)));
}

template <typename Item>
Item& Named(std::vector<Item>& items, const std::string& name) {
  const auto found = std::ranges::find(items, name, &Item::name);
  if (found == items.end()) throw std::out_of_range("nothing is named " + name);
  return *found;
}

inline Var& VarNamed(Program& program, const std::string& name) {
  return Named(program.top().vars, name);
}

inline void Undeclare(Program& program, const std::string& name) {
  std::erase_if(program.top().vars, [&](const Var& var) { return var.name == name; });
}

inline void Reshape(Program& program, const std::string& name, const Shape& shape) {
  VarNamed(program, name) = VarNamed(program, name).WithShape(shape);
}

// The first op of `type` that has `arg` in a slot or as its `variable`. "" matches anything.
inline std::vector<Op>::iterator Find(Program& program, const std::string& type,
                                      const std::string& arg = "") {
  const auto found = std::ranges::find_if(program.top().ops, [&](const Op& op) {
    bool has_arg = arg.empty() || op.GetString("variable") == arg;
    ForEachArg(op.inputs, [&](const std::string& name) { has_arg |= name == arg; });
    ForEachArg(op.outputs, [&](const std::string& name) { has_arg |= name == arg; });
    return has_arg && (type.empty() || op.type == type);
  });
  if (found == program.top().ops.end()) throw std::out_of_range("no op " + type + " has " + arg);
  return found;
}

inline Op Take(Program& program, const std::string& type, const std::string& arg = "") {
  const auto found = Find(program, type, arg);
  Op op = std::move(*found);
  program.top().ops.erase(found);
  return op;
}

inline void Repeat(Program& program, const std::string& type, const std::string& arg = "") {
  const auto found = Find(program, type, arg);
  program.top().ops.insert(found, Op(*found));
}

inline void MoveToFront(Program& program, const std::string& type, const std::string& arg = "") {
  const auto found = Find(program, type, arg);
  std::rotate(program.top().ops.begin(), found, found + 1);
}

inline void MoveToEnd(Program& program, const std::string& type, const std::string& arg = "") {
  program.top().ops.push_back(Take(program, type, arg));
}

inline Op Assign(const std::string& from, const std::string& to) {
  return {.type = "assign", .inputs = {{"X", {from}}}, .outputs = {{"Out", {to}}}};
}

// An op that runs `inner` in a new sub-block, and has no slots that would give it away.
inline Op Nested(Program& program, Op inner, std::vector<Var> locals = {}) {
  const int block = program.AddBlock(0);
  program.blocks[block].ops.push_back(std::move(inner));
  program.blocks[block].vars = std::move(locals);
  return {.type = "conditional_block", .attrs = {BlockAttr("sub_block", block)}};
}

inline void AppendNested(Program& program, Op inner) {
  Op outer = Nested(program, std::move(inner));  // First, since a new block moves the top one.
  program.top().ops.push_back(std::move(outer));
}

}  // namespace blockmap::test

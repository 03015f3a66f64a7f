#include "transpiler/tables/indexed_program.h"

#include <algorithm>
#include <utility>

#include "plan/program/dataflow.h"

namespace blockmap {
namespace {

template <typename Visit>
void ForEachName(const Op& op, const Visit& visit) {
  ForEachArg(op.inputs, visit);
  ForEachArg(op.outputs, visit);
}

}  // namespace

IndexedProgram::IndexedProgram(Program& program) : program_(program) {
  const std::vector<Var>& vars = program.top().vars;
  for (size_t at = 0; at < vars.size(); ++at) var_positions_.emplace(vars[at].name, at);
  const Dataflow flow(program);
  for (int number = 0; number < flow.op_count(); ++number) {
    NoteUses(number);
    if (op(number).SubBlocks().empty()) continue;
    const auto note = [&](int var) { users_[std::string(flow.name(var))].insert(number); };
    for (const Dataflow::Read read : flow.reads(number)) note(read.var);
    for (const int var : flow.writes(number)) note(var);
  }
  for (const OpBlock& block : std::span(program.blocks).subspan(1)) {
    for (const Op& inner : block.ops) {
      ForEachName(inner, [&](const std::string& name) { in_sub_blocks_.insert(name); });
    }
  }
}

Var* IndexedProgram::FindVar(const std::string& name) const {
  const auto found = var_positions_.find(name);
  return found == var_positions_.end() ? nullptr : &program_.top().vars[found->second];
}

void IndexedProgram::AddVar(Var var) {
  var_positions_[var.name] = program_.top().vars.size();
  program_.top().vars.push_back(std::move(var));
}

void IndexedProgram::RemoveVar(const std::string& name) { var_positions_.erase(name); }

const std::set<int>& IndexedProgram::Users(const std::string& name) const {
  static const std::set<int> kNone;
  const auto found = users_.find(name);
  return found == users_.end() ? kNone : found->second;
}

void IndexedProgram::NoteUses(int number) {
  ForEachName(op(number), [&](const std::string& name) { users_[name].insert(number); });
}

void IndexedProgram::ForgetUses(int number) {
  ForEachName(op(number), [&](const std::string& name) { users_[name].erase(number); });
}

void IndexedProgram::AppendOp(Op op) {
  program_.top().ops.push_back(std::move(op));
  NoteUses(static_cast<int>(program_.top().ops.size()) - 1);
}

void IndexedProgram::PrependOp(Op op) {
  prepended_.push_back(static_cast<int>(program_.top().ops.size()));
  AppendOp(std::move(op));
}

void IndexedProgram::ReplaceOp(int number, Op op) {
  ForgetUses(number);
  program_.top().ops[number] = std::move(op);
  NoteUses(number);
}

void IndexedProgram::RemoveOp(int number) {
  ReplaceOp(number, {});
  removed_.insert(number);
}

void IndexedProgram::Finish() && {
  OpBlock& top = program_.top();
  std::vector<Op> ops;
  const auto place = [&](int number) {
    if (removed_.insert(number).second) ops.push_back(std::move(top.ops[number]));
  };
  std::for_each(prepended_.rbegin(), prepended_.rend(), place);
  for (int number = 0; number < std::ssize(top.ops); ++number) place(number);
  top.ops = std::move(ops);
  std::erase_if(top.vars, [&](const Var& var) { return !var_positions_.contains(var.name); });
}

}  // namespace blockmap

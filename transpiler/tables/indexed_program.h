// A program whose top block is edited by name, once for each of thousands of tables.
#pragma once

#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "plan/program/program.h"

namespace blockmap {

// Each call takes time for the op or variable that it names, never for the whole program. Ops keep
// their numbers until Finish, which removes and moves them. Until then, edit only through this.
class IndexedProgram {
 public:
  explicit IndexedProgram(Program& program);

  // Null if the top block lacks it. Valid until the next AddVar.
  Var* FindVar(const std::string& name) const;
  void AddVar(Var var);
  void RemoveVar(const std::string& name);

  // Only its attributes may be changed in place.
  Op& op(int number) const { return program_.top().ops[number]; }
  // The ops of the top block that name it in a slot, or that reach it through a sub-block.
  const std::set<int>& Users(const std::string& name) const;
  bool IsNamedInSubBlock(const std::string& name) const { return in_sub_blocks_.contains(name); }
  void AppendOp(Op op);
  void PrependOp(Op op);
  void ReplaceOp(int number, Op op);
  void RemoveOp(int number);

  void Finish() &&;

 private:
  void NoteUses(int number);
  void ForgetUses(int number);

  Program& program_;
  absl::flat_hash_map<std::string, size_t> var_positions_;  // Without those that are removed.
  std::unordered_map<std::string, std::set<int>> users_;
  absl::flat_hash_set<std::string> in_sub_blocks_;
  std::vector<int> prepended_;
  absl::flat_hash_set<int> removed_;
};

}  // namespace blockmap

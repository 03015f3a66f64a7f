// Who reads and who writes each variable of a program's top block.
#pragma once

#include <deque>
#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "plan/program/program.h"

namespace blockmap {

// Ops and variables are numbered by their position in the top block. What an op's sub-blocks do to
// outer variables counts as done by the op. A snapshot: it dangles once the top block's variables
// change, and is out of date once its ops do.
class Dataflow {
 public:
  static constexpr int kNone = -1;

  struct Read {
    int var;
    int writer;  // The last earlier op to write it; kNone for a feed or a value of the last step.
  };

  explicit Dataflow(const Program& program);

  int op_count() const { return static_cast<int>(reads_.starts.size()) - 1; }
  int var_count() const { return static_cast<int>(names_.size()); }

  int Find(absl::string_view name) const;  // kNone if nothing declares or uses it.
  absl::string_view name(int var) const { return names_[var]; }
  // Null for a name that ops use and nothing declares, which Paddle's backward passes do leave.
  const Var* declaration(int var) const {
    return var >= 0 && var < std::ssize(declared_) ? &declared_[var] : nullptr;
  }
  const Var* Declaration(absl::string_view name) const { return declaration(Find(name)); }
  bool persistable(int var) const {
    return declaration(var) != nullptr && declaration(var)->persistable();
  }
  // A declared tensor of one element.
  bool scalar(int var) const;

  // Each variable once. An op with sub-blocks may not run them, so it also reads what it writes.
  std::span<const Read> reads(int op) const { return reads_.Row(op); }
  std::span<const int> writes(int op) const { return writes_.Row(op); }
  // In program order.
  std::span<const int> readers(int var) const { return readers_.Row(var); }
  std::span<const int> writers(int var) const { return writers_.Row(var); }
  int LastWriter(int var) const { return writers(var).empty() ? kNone : writers(var).back(); }
  // The op whose value of `name` is read by `op`, or kNone.
  int WriterOf(absl::string_view name, int op) const;

 private:
  // Lists packed end to end, since there are millions and most have one entry.
  template <typename T>
  struct Lists {
    std::vector<T> entries;
    std::vector<size_t> starts = {0};
    std::span<const T> Row(int row) const {
      return {entries.data() + starts[row], entries.data() + starts[row + 1]};
    }
  };

  int Intern(const std::string& name);
  template <typename T, typename VarOf>
  Lists<int> OpsByVar(const Lists<T>& by_op, const VarOf& var_of) const;

  std::span<const Var> declared_;
  std::deque<std::string> undeclared_;
  std::vector<absl::string_view> names_;
  absl::flat_hash_map<absl::string_view, int> ids_;
  Lists<Read> reads_;
  Lists<int> writes_;
  Lists<int> readers_;
  Lists<int> writers_;
};

// Calls `visit` with `op` and every op inside its sub-blocks.
template <typename Visit>
void ForEachOpWithin(const Program& program, const Op& op, const Visit& visit) {
  visit(op);
  for (const int block : op.SubBlocks()) {
    for (const Op& inner : program.blocks[block].ops) ForEachOpWithin(program, inner, visit);
  }
}

}  // namespace blockmap

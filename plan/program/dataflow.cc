#include "plan/program/dataflow.h"

#include <algorithm>
#include <numeric>

namespace blockmap {
namespace {

// A large program's table of names outgrows the cache, so entries are fetched this far ahead.
constexpr int kLookAhead = 4;

using Shadows = absl::flat_hash_map<absl::string_view, int>;

// Reports the names that the ops of `block` use and no enclosing sub-block declares.
template <typename OnRead, typename OnWrite>
void VisitOuterNames(const Program& program, int block, Shadows& shadows, const OnRead& on_read,
                     const OnWrite& on_write) {
  const auto shadow = [&](int change) {
    for (const Var& var : program.blocks[block].vars) {
      // Paddle keeps every persistable in the root scope, wherever it is declared.
      if (!var.persistable()) shadows[var.name] += change;
    }
  };
  const auto if_outer = [&](const auto& report) {
    return [&](const std::string& name) {
      const auto found = shadows.find(name);
      if (found == shadows.end() || found->second == 0) report(name);
    };
  };
  shadow(+1);
  for (const Op& op : program.blocks[block].ops) {
    ForEachArg(op.inputs, if_outer(on_read));
    ForEachArg(op.outputs, if_outer(on_write));
    for (const int inner : op.SubBlocks()) {
      VisitOuterNames(program, inner, shadows, on_read, on_write);
    }
  }
  shadow(-1);
}

void SortUnique(std::vector<int>& values) {
  std::ranges::sort(values);
  values.erase(std::unique(values.begin(), values.end()), values.end());
}

}  // namespace

Dataflow::Dataflow(const Program& program) : declared_(program.top().vars) {
  ids_.reserve(declared_.size());
  names_.reserve(declared_.size());
  for (const Var& var : declared_) {
    if (const Var* later = declaration(var_count() + kLookAhead)) ids_.prefetch(later->name);
    ids_.emplace(var.name, var_count());
    names_.emplace_back(var.name);
  }
  std::vector<int> last_writer;
  std::vector<int> read;
  std::vector<int> written;
  const std::vector<Op>& ops = program.top().ops;
  for (const Op& op : ops) {
    if (const int later = op_count() + kLookAhead; later < std::ssize(ops)) {
      const auto prefetch = [this](const std::string& name) { ids_.prefetch(name); };
      ForEachArg(ops[later].inputs, prefetch);
      ForEachArg(ops[later].outputs, prefetch);
    }
    read.clear();
    written.clear();
    ForEachArg(op.inputs, [&](const std::string& name) { read.push_back(Intern(name)); });
    ForEachArg(op.outputs, [&](const std::string& name) { written.push_back(Intern(name)); });
    last_writer.resize(names_.size(), kNone);
    if (const std::vector<int> sub_blocks = op.SubBlocks(); !sub_blocks.empty()) {
      const auto note_in = [this](std::vector<int>& list) {
        return [this, &list](const std::string& name) {
          if (const int var = Find(name); declaration(var) != nullptr) list.push_back(var);
        };
      };
      Shadows shadows;
      for (const int block : sub_blocks) {
        VisitOuterNames(program, block, shadows, note_in(read), note_in(written));
      }
      for (const int var : written) {
        if (last_writer[var] != kNone || persistable(var)) read.push_back(var);
      }
    }
    SortUnique(read);
    SortUnique(written);
    for (const int var : read) reads_.entries.push_back({var, last_writer[var]});
    for (const int var : written) {
      writes_.entries.push_back(var);
      last_writer[var] = op_count();
    }
    reads_.starts.push_back(reads_.entries.size());
    writes_.starts.push_back(writes_.entries.size());
  }
  readers_ = OpsByVar(reads_, [](Read each) { return each.var; });
  writers_ = OpsByVar(writes_, [](int var) { return var; });
}

int Dataflow::Intern(const std::string& name) {
  if (const int var = Find(name); var != kNone) return var;
  names_.emplace_back(undeclared_.emplace_back(name));
  return ids_[names_.back()] = var_count() - 1;
}

template <typename T, typename VarOf>
Dataflow::Lists<int> Dataflow::OpsByVar(const Lists<T>& by_op, const VarOf& var_of) const {
  Lists<int> by_var;
  by_var.starts.assign(names_.size() + 1, 0);
  for (const T& entry : by_op.entries) ++by_var.starts[var_of(entry) + 1];
  std::partial_sum(by_var.starts.begin(), by_var.starts.end(), by_var.starts.begin());
  by_var.entries.resize(by_op.entries.size());
  std::vector<size_t> next = by_var.starts;
  for (int op = 0; op < op_count(); ++op) {
    for (const T& entry : by_op.Row(op)) by_var.entries[next[var_of(entry)]++] = op;
  }
  return by_var;
}

int Dataflow::Find(absl::string_view name) const {
  const auto found = ids_.find(name);
  return found == ids_.end() ? kNone : found->second;
}

bool Dataflow::scalar(int var) const {
  const Var* declared = declaration(var);
  return declared != nullptr && declared->is_tensor() && ElementCount(declared->shape()) == 1;
}

int Dataflow::WriterOf(absl::string_view name, int op) const {
  const int var = Find(name);
  if (var == kNone) return kNone;
  const std::span<const int> all = writers(var);
  const auto later = std::ranges::lower_bound(all, op);
  return later == all.begin() ? kNone : *(later - 1);
}

}  // namespace blockmap

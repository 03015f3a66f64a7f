#include "transpiler/verify/program_index.h"

#include <algorithm>
#include <array>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"
#include "base/text.h"
#include "plan/folder_layout.h"

namespace blockmap::verify {

// The names that sub-blocks declare for themselves, which hide those of the top block.
class ProgramIndex::Scopes {
 public:
  Scopes(const Program& program, std::span<const int> as_top)
      : program_(program), names_(program.blocks.size()) {
    for (size_t block = 1; block < names_.size(); ++block) {
      for (const Var& var : program.blocks[block].vars) names_[block].insert(var.name);
    }
    for (const int block : as_top) names_[block].clear();
  }

  bool Hides(int block, absl::string_view name) const {
    for (; block > 0; block = program_.blocks[block].header.parent_idx()) {
      if (names_[block].contains(name)) return true;
    }
    return false;
  }

 private:
  const Program& program_;
  std::vector<absl::flat_hash_set<absl::string_view>> names_;
};

ProgramIndex::ProgramIndex(absl::string_view stem, const Program& program, Faults& faults)
    : ProgramIndex(stem, program, std::array{0}, faults) {}

ProgramIndex::ProgramIndex(absl::string_view stem, const Program& program,
                           std::span<const int> blocks, Faults& faults)
    : file_(ProgramFileName(stem, program)), program_(program), faults_(faults) {
  usages_.reserve(program.top().vars.size());
  for (const Var& var : program.top().vars) usages_[var.name].var = &var;
  for (const int block : blocks) {
    for (const Op& each : program.blocks[block].ops) ops_.push_back({&each, block});
    if (block == 0) continue;
    for (const Var& var : program.blocks[block].vars) usages_[var.name].var = &var;
  }
  const Scopes scopes(program, blocks);
  for (int position = 0; position < op_count(); ++position) {
    NoteUses(op(position), 0, position, scopes);
  }
}

void ProgramIndex::NoteUses(const Op& op, int block, int position, const Scopes& scopes) {
  const auto note = [&](const std::vector<Slot>& slots, Positions Usage::*role) {
    ForEachArg(slots, [&](const std::string& name) {
      if (scopes.Hides(block, name)) return;
      Positions& positions = usages_[name].*role;
      if (positions.empty() || positions.back() != position) positions.push_back(position);
    });
  };
  note(op.inputs, &Usage::readers);
  note(op.outputs, &Usage::writers);
  if (program_.blocks.size() == 1) return;
  for (const int sub_block : op.SubBlocks()) {
    for (const Op& inner : program_.blocks[sub_block].ops) {
      NoteUses(inner, sub_block, position, scopes);
    }
  }
}

const Usage& ProgramIndex::operator[](absl::string_view name) const {
  static const Usage kUnknown;
  const auto found = usages_.find(name);
  return found == usages_.end() ? kUnknown : found->second;
}

std::string ProgramIndex::OpText(int position) const {
  const int block = block_at(position);
  return absl::StrCat("op ", &op(position) - program_.blocks[block].ops.data(), " (",
                      QuoteIfOdd(op(position).type), ")",
                      block == 0 ? "" : absl::StrCat(" of block ", block));
}

const Var* ProgramIndex::ExpectTensor(absl::string_view name) const {
  const Var* var = (*this)[name].var;
  if (var != nullptr && var->is_tensor()) return var;
  Fault(Quote(name), var == nullptr ? " is not declared" : " is not declared as a tensor");
  return nullptr;
}

const Var* ProgramIndex::ExpectTensor(absl::string_view name, absl::string_view dtype,
                                      std::span<const int64_t> shape) const {
  const Var* var = ExpectTensor(name);
  if (var == nullptr) return nullptr;
  const std::string declared = DataTypeName(var->dtype());
  if (declared != dtype || !std::ranges::equal(var->shape(), shape)) {
    Fault(Quote(name), " is declared as ", declared, " ", ShapeText(var->shape()),
          " but should be ", QuoteIfOdd(dtype), " ", ShapeText(shape));
  }
  return var;
}

const std::string* ProgramIndex::ExpectOne(int position, absl::string_view slot,
                                           std::span<const std::string> args) const {
  if (args.size() == 1) return &args.front();
  Fault(OpText(position), " has ", Counted(std::ssize(args), "variable"), " in its slot ", slot,
        " instead of one");
  return nullptr;
}

const std::string* ProgramIndex::ExpectInput(int position, absl::string_view slot) const {
  return ExpectOne(position, slot, op(position).Inputs(slot));
}

const std::string* ProgramIndex::ExpectOutput(int position, absl::string_view slot) const {
  return ExpectOne(position, slot, op(position).Outputs(slot));
}

void ProgramIndex::ExpectOwnOpsAmong(std::span<const char* const> allowed) const {
  for (const OpBlock& block : program_.blocks) {
    for (const Op& each : block.ops) {
      if (!absl::StartsWith(each.type, "blockmap_")) continue;
      if (&block != &program_.top()) {
        Fault(QuoteIfOdd(each.type), " is in sub-block ", block.header.idx(),
              ", where it may run any number of times");
      } else if (std::ranges::find(allowed, each.type) == allowed.end()) {
        Fault(QuoteIfOdd(each.type), " does not belong in this program");
      }
    }
  }
}

}  // namespace blockmap::verify

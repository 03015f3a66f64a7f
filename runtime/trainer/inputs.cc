#include "runtime/trainer/inputs.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "plan/op_traits.h"
#include "plan/plan.h"
#include "plan/program/dataflow.h"

namespace blockmap {
namespace {

class InputFinder {
 public:
  InputFinder(const BlockMap& map, const Program& program)
      : ops_(program.top().ops), flow_(program), input_of_(flow_.var_count(), Dataflow::kNone) {
    for (const Variable& variable : map.variables) served_.emplace(variable.name, &variable);
  }

  std::vector<ProgramInput> Run() && {
    for (int op = 0; op < flow_.op_count(); ++op) {
      for (const Dataflow::Read read : flow_.reads(op)) {
        // An op with sub-blocks counts as reading what it writes.
        const bool own_output = !ops_[op].SubBlocks().empty() && !flow_.writers(read.var).empty();
        if (read.writer == Dataflow::kNone && !own_output) Add(read.var);
      }
      NoteUses(op);
    }
    return std::move(inputs_);
  }

 private:
  void Add(int var) {
    const Var* declared = flow_.declaration(var);
    if (declared == nullptr || declared->persistable() || !declared->is_tensor() ||
        input_of_[var] != Dataflow::kNone) {
      return;
    }
    input_of_[var] = static_cast<int>(inputs_.size());
    inputs_.push_back({declared->name, declared->dtype(),
                       Shape(declared->shape().begin(), declared->shape().end())});
  }

  // The input whose values `op` reads as `name`, in whatever shape. Null if they are computed.
  ProgramInput* Source(absl::string_view name, int op) {
    while ((op = flow_.WriterOf(name, op)) != Dataflow::kNone) {
      if (!IsOneOf(ops_[op].type, {"reshape", "reshape2", "squeeze2", "unsqueeze2", "assign"})) {
        return nullptr;
      }
      name = ops_[op].Input("X");
    }
    const int var = flow_.Find(name);
    return var == Dataflow::kNone || input_of_[var] == Dataflow::kNone ? nullptr
                                                                       : &inputs_[input_of_[var]];
  }

  // -1 if it is not known.
  int64_t DeclaredSize(absl::string_view name, int64_t axis) const {
    const Var* declared = flow_.Declaration(name);
    const int64_t rank = declared != nullptr ? std::ssize(declared->shape()) : 0;
    return axis < -rank || axis >= rank ? -1 : declared->shape()[axis < 0 ? axis + rank : axis];
  }

  void NoteRange(int op, absl::string_view slot, const IndexRange& range) {
    for (const std::string& name : ops_[op].Inputs(slot)) {
      ProgramInput* input = Source(name, op);
      if (input != nullptr && range.count > 0) input->ranges.push_back(range);
    }
  }

  void NoteUses(int index) {
    const Op& op = ops_[index];
    const auto rows_of = [](const std::string& table) { return "rows of table " + Quote(table); };
    if (op.type == kPushScalarsOp) {
      for (const std::string& name : op.Inputs("X")) {
        if (ProgramInput* input = Source(name, index)) input->goes_to_pservers = true;
      }
    } else if (op.type == kPullRowsOp) {
      const auto found = served_.find(op.GetString("variable"));
      if (found == served_.end()) return;
      const Variable& table = *found->second;
      if (table.shape.empty() || table.hashing) return;
      NoteRange(index, "Ids", {rows_of(table.name), table.shape[0]});
    } else if (IsLookup(op)) {
      IndexRange range = {rows_of(op.Input("W")), DeclaredSize(op.Input("W"), 0)};
      if (const int64_t padding = op.GetInt("padding_idx", -1); padding != -1)
        range.exempt = padding;
      NoteRange(index, "Ids", range);
    } else if (IsOneOf(op.type,
                       {"softmax_with_cross_entropy", "cross_entropy", "cross_entropy2"}) &&
               !op.GetBool("soft_label")) {
      const std::string& scores = op.Input(op.Inputs("X").empty() ? "Logits" : "X");
      NoteRange(index, "Label",
                {"classes", DeclaredSize(scores, op.GetInt("axis", -1)),
                 op.GetInt("ignore_index", -100)});
    }
  }

  absl::flat_hash_map<absl::string_view, const Variable*> served_;
  const std::vector<Op>& ops_;
  const Dataflow flow_;
  std::vector<int> input_of_;
  std::vector<ProgramInput> inputs_;
};

}  // namespace

std::vector<ProgramInput> FindInputs(const BlockMap& map, const Program& program) {
  return InputFinder(map, program).Run();
}

}  // namespace blockmap

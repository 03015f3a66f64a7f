#include <algorithm>
#include <memory>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "base/one_of.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/pir/codec.h"
#include "plan/pir/constants.h"
#include "plan/pir/signatures.h"
#include "plan/pir/source.h"

namespace blockmap::pir {
namespace {

constexpr int64_t kPaddle3 = 3'000'000;

class Raiser {
 public:
  explicit Raiser(const Source& source)
      : source_(source),
        document_(source.document),
        constants_(source),
        raised_(document_.ops.size()) {
    if (document_.additions) {
      for (const Additions::OwnOp& own : document_.additions->ops) {
        ForEachArg(own.op.inputs, [&](const std::string& name) { needed_.insert(name); });
      }
    }
    for (const Operation& op : document_.ops) {
      for (const auto* ids : {&op.operands, &op.captured}) {
        for (const ValueId id : *ids) ++uses_[id];
      }
    }
  }

  absl::StatusOr<Program> Run() && {
    // From the end, since an op that only served as another's attribute or list is left out.
    for (int index = static_cast<int>(document_.ops.size()) - 1; index >= 0; --index) {
      const Operation& op = document_.ops[index];
      if (IsLeftOut(op)) continue;
      ASSIGN_OR_RETURN(raised_[index], RaiseOp(op));
      raised_[index]->pir_op = index;
    }
    Program program;
    program.header.mutable_version()->set_version(kPaddle3);
    program.AddBlock(-1);
    PlaceOps(program.top().ops);
    Declare(program.top());
    if (document_.additions) *program.header.mutable_blockmap_plan() = document_.additions->stamp;
    return program;
  }

 private:
  // Lower writes such an op again where a later one needs it.
  bool IsLeftOut(const Operation& op) {
    if (!op.source_name.empty() || source_.IsImplied(op)) {
      for (const ValueId id : op.operands) needed_.insert(source_.NameOf(id));
      return true;
    }
    if (op.name == kCombine || op.name == "pd_op.fetch") return true;
    // Its results are the members of a list that an op has changed in place.
    if (op.name == kSplit && op.operands.size() == 1 && ListOf(op.operands[0]) != nullptr &&
        source_.ProducerOf(op.operands[0]).name != kCombine) {
      return true;
    }
    // coalesce_tensor joins an RNN's weights for cuDNN, and would take them out of their blocks.
    const bool only_serves = constants_.IsMadeBy(op) || absorbed_.contains(&op) ||
                             IsOneOf(op.name, {kSplit, "pd_op.full", "pd_op.coalesce_tensor"});
    return only_serves && std::ranges::none_of(op.results, [&](ValueId id) {
             return id != kNoValue && needed_.contains(source_.NameOf(id));
           });
  }

  bool IsPersistable(ValueId id) const { return document_.values.at(id).is_persistable; }

  // The `combine` whose members the value holds, also after an op has changed them in place.
  const Operation* ListOf(ValueId id) const {
    if (id == kNoValue) return nullptr;
    const Operation* producer = &source_.ProducerOf(id);
    if (producer->name == kCombine) return producer;
    const size_t index = std::ranges::find(producer->results, id) - producer->results.begin();
    const std::optional<size_t> changed = OperandChangedInPlace(producer->name, index);
    if (!changed || *changed >= producer->operands.size()) return nullptr;
    const ValueId operand = producer->operands[*changed];
    if (operand == kNoValue || source_.ProducerOf(operand).name != kCombine) return nullptr;
    return &source_.ProducerOf(operand);
  }

  // A list gives the names of its members.
  std::vector<std::string> NamesOf(ValueId id, bool is_read) {
    const Operation* list = ListOf(id);
    std::vector<std::string> names;
    for (const ValueId member :
         list == nullptr ? std::span<const ValueId>(&id, 1) : std::span(list->operands)) {
      if (member == kNoValue || !document_.values.at(member).type) continue;
      names.push_back(source_.NameOf(member));
      if (is_read) needed_.insert(source_.NameOf(member));
    }
    return names;
  }

  void AddInput(Op& op, std::string slot, ValueId id) {
    std::vector<std::string> names = NamesOf(id, /*is_read=*/true);
    if (!names.empty()) op.inputs.push_back({std::move(slot), std::move(names)});
  }

  void AddOutput(Op& op, std::string slot, ValueId id) {
    std::vector<std::string> names = NamesOf(id, /*is_read=*/false);
    if (!names.empty()) op.outputs.push_back({std::move(slot), std::move(names)});
  }

  absl::StatusOr<Op> RaiseOp(const Operation& from) {
    if (!from.target_name.empty()) {
      Op op = {.type = "assign", .outputs = {{"Out", {from.target_name}}}};
      AddInput(op, "X", from.operands[0]);
      return op;
    }
    const Signature* signature = FindSignature(from.name);
    if (signature != nullptr && Fits(from, *signature)) return RaiseKnown(from, *signature);
    if (IsOptimizerNamed(from.name)) {
      return BadInput("op ", Quote(from.name), " has ",
                      Counted(std::ssize(from.operands), "operand"), " where Paddle 3.3's has ",
                      signature->operands.size(), "; save the program with that release");
    }
    return RaiseOpaque(from);
  }

  // A fill has no operand, and its form that works in place has one.
  static bool Fits(const Operation& from, const Signature& signature) {
    const bool is_fill = from.operands.empty() && signature.operands.front().slot == "Out";
    return !from.has_regions && from.results.size() == signature.results.size() &&
           (is_fill || from.operands.size() == signature.operands.size());
  }

  Op RaiseKnown(const Operation& from, const Signature& signature) {
    Op op = {.type = signature.type, .attrs = from.attrs};
    for (const auto& [name, other] : signature.renamed_attributes) Rename(name, other, op);
    for (size_t index = 0; index < from.results.size(); ++index) {
      AddOutput(op, signature.results[index], from.results[index]);
    }
    std::vector<ValueId> tensors;
    for (size_t index = 0; index < from.operands.size(); ++index) {
      const Signature::Operand& operand = signature.operands[index];
      std::optional<Attr> constant;
      if (!operand.attribute.empty()) {
        constant = constants_.AsAttribute(operand.attribute, from.operands[index]);
      }
      if (constant) op.SetAttr(*constant);
      tensors.push_back(constant || operand.slot == "Out" ? kNoValue : from.operands[index]);
    }
    if (op.FindAttr("dim") != nullptr && op.GetInts("dim").empty()) {
      op.SetAttr(BoolAttr("reduce_all", true));
      if (op.type == "reduce_sum") AddUpStackedNumbers(op, tensors[0]);
    }
    for (size_t index = 0; index < tensors.size(); ++index) {
      AddInput(op, signature.operands[index].slot, tensors[index]);
    }
    return op;
  }

  static void Rename(const std::string& name, const std::string& other, Op& op) {
    for (Attr& attr : op.attrs) {
      if (attr->name() != name) continue;
      proto::AttrDesc renamed = *attr;
      renamed.set_name(other);
      attr = Attr(std::move(renamed));
    }
  }

  // A global norm stacks one number for each parameter and sums the stack. As a `sum` of the
  // numbers it becomes one total, as a ProgramDesc's does.
  void AddUpStackedNumbers(Op& op, ValueId& operand) {
    if (operand == kNoValue || uses_[operand] != 1 || op.FindAttr("out_dtype") != nullptr) return;
    const Operation& stack = source_.ProducerOf(operand);
    if (stack.name != "pd_op.stack" || stack.operands.size() != 1) return;
    const Operation* list = ListOf(stack.operands[0]);
    const auto is_number = [&](ValueId id) {
      if (id == kNoValue) return false;
      const std::optional<Var>& type = document_.values.at(id).type;
      return type && type->is_tensor() && ElementCount(type->shape()) == 1;
    };
    if (list == nullptr || !std::ranges::all_of(list->operands, is_number)) return;
    absorbed_.insert(&stack);
    operand = stack.operands[0];
    op.type = "sum";
    op.attrs.clear();
  }

  Op RaiseOpaque(const Operation& from) {
    Op op = {.type = from.name, .attrs = from.attrs};
    for (size_t index = 0; index < from.operands.size(); ++index) {
      AddInput(op,
               index == 0   ? "X"
               : index == 1 ? "Y"
                            : absl::StrCat("In", index),
               from.operands[index]);
    }
    for (size_t index = 0; index < from.results.size(); ++index) {
      AddOutput(op, index == 0 ? "Out" : absl::StrCat("Out", index), from.results[index]);
    }
    const auto all_of = [&](const std::vector<ValueId>& ids, bool is_read) {
      std::vector<std::string> names;
      for (const ValueId id : ids)
        std::ranges::move(NamesOf(id, is_read), std::back_inserter(names));
      return names;
    };
    if (!from.captured.empty()) op.SetInputs("Captured", all_of(from.captured, true));
    if (!from.changed.empty()) op.SetOutputs("Changed", all_of(from.changed, false));
    return op;
  }

  void PlaceOps(std::vector<Op>& ops) {
    std::span<const Additions::OwnOp> own;
    if (document_.additions) own = document_.additions->ops;
    for (size_t index = 0; index < raised_.size(); ++index) {
      for (; !own.empty() && own.front().before <= index; own = own.subspan(1)) {
        ops.push_back(own.front().op);
      }
      if (raised_[index]) ops.push_back(*std::move(raised_[index]));
    }
    for (const Additions::OwnOp& each : own) ops.push_back(each.op);
  }

  static Var Marked(const Var& var, const Operation& source) {
    proto::VarDesc desc = *var.desc;
    if (source.name == "builtin.parameter") desc.set_is_parameter(true);
    if (!var.persistable()) desc.set_need_check_feed(true);
    return {var.name, Encoded(std::move(desc))};
  }

  void Declare(OpBlock& block) const {
    absl::flat_hash_set<absl::string_view> used;
    for (const Op& op : block.ops) {
      for (const auto* slots : {&op.inputs, &op.outputs}) {
        ForEachArg(*slots, [&](const std::string& name) { used.insert(name); });
      }
    }
    absl::flat_hash_set<std::string> declared;
    const auto declare = [&](Var var) {
      if (declared.insert(var.name).second) block.vars.push_back(std::move(var));
    };
    if (document_.additions) std::ranges::for_each(document_.additions->vars, declare);
    const auto var_of = [&](ValueId id, const std::string& name, bool is_persistable) {
      return document_.values.at(id).type->WithName(name).WithPersistable(is_persistable);
    };
    for (const Operation& op : document_.ops) {
      if (op.source_name.empty()) continue;
      declare(Marked(var_of(op.results[0], op.source_name, IsPersistable(op.results[0])), op));
    }
    for (const Operation& op : document_.ops) {
      if (op.target_name.empty()) continue;
      const bool lasts = op.name == "builtin.set_parameter" || IsPersistable(op.operands[0]);
      declare(var_of(op.operands[0], op.target_name, lasts));
    }
    for (const Operation& op : document_.ops) {
      for (const ValueId id : op.results) {
        if (id == kNoValue || !document_.values.at(id).type) continue;
        if (used.contains(source_.NameOf(id))) declare(var_of(id, source_.NameOf(id), false));
      }
    }
  }

  const Source& source_;
  const Document& document_;
  const Constants constants_;
  std::vector<std::optional<Op>> raised_;  // By the document's ops.
  absl::flat_hash_map<ValueId, int> uses_;
  absl::flat_hash_set<absl::string_view> needed_;  // What raised ops read as tensors.
  absl::flat_hash_set<const Operation*> absorbed_;
};

}  // namespace

absl::StatusOr<Program> Raise(Document document) {
  auto source = std::make_shared<const Source>(std::move(document));
  ASSIGN_OR_RETURN(Program program, Raiser(*source).Run());
  program.pir = std::move(source);
  return program;
}

}  // namespace blockmap::pir

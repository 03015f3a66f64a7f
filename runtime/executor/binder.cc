#include "runtime/executor/binder.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_split.h"
#include "base/text.h"
#include "runtime/executor/executor.h"

namespace blockmap {
namespace {

// Bookkeeping, and the choice and tuning of Paddle's back ends.
bool ChangesNoResult(absl::string_view attribute) {
  static const absl::flat_hash_set<absl::string_view> kNames = absl::StrSplit(
      "op_role op_role_var op_namescope op_callstack op_device with_quant_attr is_test force_cpu "
      "place_type use_cudnn use_mkldnn use_onednn mkldnn_data_type onednn_data_type data_format "
      "x_data_format y_data_format Scale_x Scale_y Scale_out scale_x scale_y scale_out",
      ' ');
  return kNames.contains(attribute);
}

// Paddle adds features behind attributes that are false, zero or empty until they are used.
bool IsSwitchedOff(const proto::AttrDesc& attr) {
  return !attr.b() && attr.i() == 0 && attr.l() == 0 && attr.f() == 0 && attr.float64() == 0 &&
         attr.s().empty() && attr.ints().empty() && attr.longs().empty() && attr.floats().empty() &&
         attr.float64s().empty() && attr.strings().empty() && attr.bools().empty() &&
         !attr.has_scalar() && attr.scalars().empty() && !attr.has_block_idx() &&
         attr.blocks_idx().empty();
}

}  // namespace

absl::Status ListArgument::Get(std::vector<int64_t>& values) const {
  if (inputs.size() == 1) return ReadIntegers(*inputs.front(), values);
  if (inputs.empty()) {
    values = attribute;
    return absl::OkStatus();
  }
  values.clear();
  for (const Tensor* input : inputs) {
    if (input->elements() != 1 || !IsInteger(input->dtype())) {
      return BadInput("each tensor in a list of sizes or axes must be one integer");
    }
    values.push_back(ConvertNumber<int64_t>(input->scalar()));
  }
  return absl::OkStatus();
}

std::vector<const Tensor*> Binder::Inputs(absl::string_view slot, unsigned rules) {
  known_.push_back(slot);
  std::vector<const Tensor*> tensors;
  for (const std::string& name : op_.Inputs(slot)) {
    tensors.push_back(&scope_[name]);
    operands_.inputs.push_back({name, tensors.back(), rules});
  }
  if (tensors.empty() && (rules & kOptional) == 0) Refuse(BadInput("it has no input ", slot));
  return tensors;
}

const Tensor* Binder::Input(absl::string_view slot, unsigned rules) {
  const std::vector<const Tensor*> tensors = Inputs(slot, rules);
  if (tensors.size() > 1) Refuse(BadInput("it has more than one input ", slot));
  return tensors.empty() ? nullptr : tensors.front();
}

std::vector<Tensor*> Binder::OptionalOutputs(absl::string_view slot) {
  std::vector<Tensor*> tensors;
  for (const std::string& name : op_.Outputs(slot)) {
    if (name == kEmptyName) {
      tensors.push_back(nullptr);
      continue;
    }
    Tensor* tensor = &scope_[name];
    bool in_use = std::ranges::count(operands_.outputs, tensor, &Operands::Output::tensor) > 0;
    ForEachArg(op_.inputs, [&](const std::string& input) { in_use |= input == name; });
    tensors.push_back(in_use ? Scratch() : tensor);
    operands_.outputs.push_back({tensor, tensors.back()});
  }
  return tensors;
}

Tensor* Binder::OptionalOutput(absl::string_view slot) {
  const std::vector<Tensor*> tensors = OptionalOutputs(slot);
  if (tensors.size() > 1) Refuse(BadInput("it has more than one output ", slot));
  return tensors.empty() ? nullptr : tensors.front();
}

Tensor* Binder::Output(absl::string_view slot) {
  Tensor* tensor = OptionalOutput(slot);
  return tensor != nullptr ? tensor : Scratch();
}

const Var* Binder::DeclaredOutput(absl::string_view slot) const {
  for (const OpBlock& block : program_.blocks) {
    const auto var = std::ranges::find(block.vars, op_.Output(slot), &Var::name);
    if (var != block.vars.end()) return &*var;
  }
  return nullptr;
}

Shape Binder::ScalarShape(absl::string_view output_slot) const {
  const Var* declared = DeclaredOutput(output_slot);
  return declared != nullptr && declared->shape().empty() ? Shape{} : Shape{1};
}

const proto::AttrDesc* Binder::Attribute(absl::string_view name) {
  known_.push_back(name);
  return op_.FindAttr(name);
}

int64_t Binder::Int(absl::string_view name, int64_t otherwise) {
  known_.push_back(name);
  return op_.GetInt(name, otherwise);
}

double Binder::Float(absl::string_view name, double otherwise) {
  const proto::AttrDesc* attr = Attribute(name);
  if (attr != nullptr && (attr->b() || attr->scalar().b())) return 1;
  return op_.GetFloat(name, otherwise);
}

bool Binder::Bool(absl::string_view name, bool otherwise) {
  known_.push_back(name);
  return op_.GetBool(name, otherwise);
}

std::string Binder::String(absl::string_view name) {
  known_.push_back(name);
  return op_.GetString(name);
}

std::vector<int64_t> Binder::Ints(absl::string_view name) {
  known_.push_back(name);
  return op_.GetInts(name);
}

std::optional<DataType> Binder::Type(absl::string_view name) {
  const int64_t number = Int(name, -1);
  if (number == -1) return std::nullopt;
  if (!proto::VarType::Type_IsValid(static_cast<int>(number))) {
    Refuse(BadInput("its attribute ", Quote(name), " is ", number, ", which is no type"));
    return std::nullopt;
  }
  const auto dtype = static_cast<DataType>(static_cast<int>(number));
  if (!IsConvertible(dtype)) {
    Refuse(BadInput("its attribute ", Quote(name), " is ", DataTypeName(dtype),
                    ", which is not implemented; build the model in float32 or float64"));
  }
  return dtype;
}

NumberArgument Binder::Number(absl::string_view name, double otherwise, absl::string_view slot) {
  return {Float(name, otherwise), Input(slot, kOptional | kOwnType | kOneElement)};
}

ListArgument Binder::List(absl::string_view name, std::initializer_list<absl::string_view> slots) {
  Ignore(slots);
  const auto* given = std::ranges::find_if(slots, [&](auto slot) { return HasInput(slot); });
  if (given == slots.end()) return {Ints(name)};
  return {Ints(name), Inputs(*given, kOwnType)};
}

void Binder::Ignore(std::initializer_list<absl::string_view> names) {
  known_.insert(known_.end(), names);
}

Kernel Binder::SubBlock(absl::string_view name) {
  const proto::AttrDesc* attr = Attribute(name);
  if (attr == nullptr || attr->type() != proto::BLOCK) {
    Refuse(BadInput("it has no block ", Quote(name)));
    return nullptr;
  }
  std::vector<BoundOp> ops;
  for (const Op& op : program_.blocks[attr->block_idx()].ops) {
    absl::StatusOr<BoundOp> bound = BindOp(program_, op, seed_, scope_);
    Refuse(bound.status());
    if (bound.ok()) ops.push_back(*std::move(bound));
  }
  return [ops = std::move(ops)] {
    for (const BoundOp& op : ops) RETURN_IF_ERROR(op());
    return absl::OkStatus();
  };
}

absl::Status Binder::Finish() {
  const auto is_known = [&](absl::string_view name) {
    return std::ranges::find(known_, name) != known_.end();
  };
  for (const Slot& slot : op_.inputs) {
    if (!slot.args.empty() && !is_known(slot.name)) {
      Refuse(BadInput("its input ", Quote(slot.name), " is not implemented"));
    }
  }
  for (const Attr& attr : op_.attrs) {
    if (attr->type() == proto::VAR || attr->type() == proto::VARS) {
      Refuse(BadInput("its attribute ", Quote(attr->name()),
                      " is a tensor, which is not implemented; give it as a constant"));
    } else if (!is_known(attr->name()) && !ChangesNoResult(attr->name()) && !IsSwitchedOff(*attr)) {
      Refuse(BadInput("its attribute ", Quote(attr->name()), " is not implemented"));
    }
  }
  return status_;
}

}  // namespace blockmap

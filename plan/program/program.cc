#include "plan/program/program.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"

namespace blockmap {
namespace {

using proto::VarType;

std::span<const std::string> ArgsOf(const std::vector<Slot>& slots, absl::string_view name) {
  for (const Slot& slot : slots) {
    if (slot.name == name) return slot.args;
  }
  return {};
}

const std::string& FirstOrEmpty(std::span<const std::string> args) {
  static const std::string kNone;
  return args.empty() ? kNone : args.front();
}

void SetArgs(std::vector<Slot>& slots, absl::string_view name, std::vector<std::string> args) {
  for (Slot& slot : slots) {
    if (slot.name == name) {
      slot.args = std::move(args);
      return;
    }
  }
  slots.push_back({std::string(name), std::move(args)});
}

template <typename Fill>
Attr MakeAttr(absl::string_view name, proto::AttrType type, const Fill& fill) {
  proto::AttrDesc attr;
  attr.set_name(std::string(name));
  attr.set_type(type);
  fill(attr);
  return Attr(std::move(attr));
}

const VarType::Tensor& TensorOf(const VarType& type) {
  return type.type() == VarType::SELECTED_ROWS ? type.selected_rows() : type.lod_tensor().tensor();
}

VarType::Tensor& TensorOf(VarType& type) {
  return type.type() == VarType::SELECTED_ROWS ? *type.mutable_selected_rows()
                                               : *type.mutable_lod_tensor()->mutable_tensor();
}

struct DataTypeFacts {
  DataType dtype;
  const char* name;
  int bytes;
};

constexpr std::array<DataTypeFacts, 17> kDataTypes = {{
    {VarType::FP32, "float32", 4},
    {VarType::FP64, "float64", 8},
    {VarType::FP16, "float16", 2},
    {VarType::BF16, "bfloat16", 2},
    {VarType::FP8_E4M3FN, "float8_e4m3fn", 1},
    {VarType::FP8_E5M2, "float8_e5m2", 1},
    {VarType::COMPLEX64, "complex64", 8},
    {VarType::COMPLEX128, "complex128", 16},
    {VarType::BOOL, "bool", 1},
    {VarType::INT8, "int8", 1},
    {VarType::INT16, "int16", 2},
    {VarType::INT32, "int32", 4},
    {VarType::INT64, "int64", 8},
    {VarType::UINT8, "uint8", 1},
    {VarType::UINT16, "uint16", 2},
    {VarType::UINT32, "uint32", 4},
    {VarType::UINT64, "uint64", 8},
}};

}  // namespace

std::span<const std::string> Op::Inputs(absl::string_view slot) const {
  return ArgsOf(inputs, slot);
}
std::span<const std::string> Op::Outputs(absl::string_view slot) const {
  return ArgsOf(outputs, slot);
}
const std::string& Op::Input(absl::string_view slot) const { return FirstOrEmpty(Inputs(slot)); }
const std::string& Op::Output(absl::string_view slot) const { return FirstOrEmpty(Outputs(slot)); }
void Op::SetInputs(absl::string_view slot, std::vector<std::string> args) {
  SetArgs(inputs, slot, std::move(args));
}
void Op::SetOutputs(absl::string_view slot, std::vector<std::string> args) {
  SetArgs(outputs, slot, std::move(args));
}
void Op::RemoveOutputs(absl::string_view slot) {
  std::erase_if(outputs, [&](const Slot& each) { return each.name == slot; });
}

const proto::AttrDesc* Op::FindAttr(absl::string_view name) const {
  for (const Attr& attr : attrs) {
    if (attr->name() == name) return &*attr;
  }
  return nullptr;
}

int64_t Op::GetInt(absl::string_view name, int64_t otherwise) const {
  const proto::AttrDesc* attr = FindAttr(name);
  if (attr == nullptr) return otherwise;
  if (attr->has_scalar()) return attr->scalar().i();
  return attr->has_l() ? attr->l() : attr->i();
}

double Op::GetFloat(absl::string_view name, double otherwise) const {
  const proto::AttrDesc* attr = FindAttr(name);
  if (attr == nullptr) return otherwise;
  if (attr->has_f()) return attr->f();
  if (attr->has_float64()) return attr->float64();
  if (attr->scalar().has_r()) return attr->scalar().r();
  if (!attr->floats().empty()) return attr->floats(0);  // LARS lists a decay for each parameter.
  return static_cast<double>(GetInt(name));
}

bool Op::GetBool(absl::string_view name, bool otherwise) const {
  const proto::AttrDesc* attr = FindAttr(name);
  return attr == nullptr ? otherwise : attr->b() || attr->i() != 0;
}

std::string Op::GetString(absl::string_view name) const {
  const proto::AttrDesc* attr = FindAttr(name);
  return attr == nullptr ? "" : attr->s();
}

std::vector<int64_t> Op::GetInts(absl::string_view name) const {
  const proto::AttrDesc* attr = FindAttr(name);
  if (attr == nullptr) return {};
  if (!attr->longs().empty()) return {attr->longs().begin(), attr->longs().end()};
  return {attr->ints().begin(), attr->ints().end()};
}

std::vector<std::string> Op::GetStrings(absl::string_view name) const {
  const proto::AttrDesc* attr = FindAttr(name);
  if (attr == nullptr) return {};
  return {attr->strings().begin(), attr->strings().end()};
}

void Op::SetAttr(Attr attr) {
  for (Attr& existing : attrs) {
    if (existing->name() == attr->name()) {
      existing = std::move(attr);
      return;
    }
  }
  attrs.push_back(std::move(attr));
}

std::vector<int> Op::SubBlocks() const {
  std::vector<int> blocks;
  for (const Attr& attr : attrs) {
    if (attr->type() == proto::BLOCK) {
      blocks.push_back(attr->block_idx());
    } else if (attr->type() == proto::BLOCKS) {
      blocks.insert(blocks.end(), attr->blocks_idx().begin(), attr->blocks_idx().end());
    }
  }
  return blocks;
}

Attr IntAttr(absl::string_view name, int32_t value) {
  return MakeAttr(name, proto::INT, [&](auto& attr) { attr.set_i(value); });
}
Attr LongAttr(absl::string_view name, int64_t value) {
  return MakeAttr(name, proto::LONG, [&](auto& attr) { attr.set_l(value); });
}
Attr FloatAttr(absl::string_view name, float value) {
  return MakeAttr(name, proto::FLOAT, [&](auto& attr) { attr.set_f(value); });
}
Attr DoubleAttr(absl::string_view name, double value) {
  return MakeAttr(name, proto::FLOAT64, [&](auto& attr) { attr.set_float64(value); });
}
Attr BoolAttr(absl::string_view name, bool value) {
  return MakeAttr(name, proto::BOOLEAN, [&](auto& attr) { attr.set_b(value); });
}
Attr StringAttr(absl::string_view name, absl::string_view value) {
  return MakeAttr(name, proto::STRING, [&](auto& attr) { attr.set_s(std::string(value)); });
}
Attr IntsAttr(absl::string_view name, std::span<const int32_t> values) {
  return MakeAttr(name, proto::INTS,
                  [&](auto& attr) { attr.mutable_ints()->Assign(values.begin(), values.end()); });
}
Attr LongsAttr(absl::string_view name, std::span<const int64_t> values) {
  return MakeAttr(name, proto::LONGS,
                  [&](auto& attr) { attr.mutable_longs()->Assign(values.begin(), values.end()); });
}
Attr StringsAttr(absl::string_view name, std::span<const std::string> values) {
  return MakeAttr(name, proto::STRINGS, [&](auto& attr) {
    attr.mutable_strings()->Assign(values.begin(), values.end());
  });
}
Attr BlockAttr(absl::string_view name, int32_t block) {
  return MakeAttr(name, proto::BLOCK, [&](auto& attr) { attr.set_block_idx(block); });
}
Attr BlocksAttr(absl::string_view name, std::span<const int32_t> blocks) {
  return MakeAttr(name, proto::BLOCKS, [&](auto& attr) {
    attr.mutable_blocks_idx()->Assign(blocks.begin(), blocks.end());
  });
}

bool Var::is_tensor() const { return kind() == VarType::LOD_TENSOR || is_sparse(); }

DataType Var::dtype() const { return TensorOf(desc->type()).data_type(); }

std::span<const int64_t> Var::shape() const {
  const auto& dims = TensorOf(desc->type()).dims();
  return {dims.data(), static_cast<size_t>(dims.size())};
}

Var Var::WithShape(std::span<const int64_t> new_shape) const {
  if (std::ranges::equal(new_shape, shape())) return *this;
  proto::VarDesc changed = *desc;
  TensorOf(*changed.mutable_type()).mutable_dims()->Assign(new_shape.begin(), new_shape.end());
  return {name, Encoded(std::move(changed))};
}

Var Var::WithPersistable(bool value) const {
  if (value == persistable()) return *this;
  proto::VarDesc changed = *desc;
  changed.set_persistable(value);
  if (!value) changed.clear_is_parameter();
  return {name, Encoded(std::move(changed))};
}

Var TensorVar(std::string name, DataType dtype, std::span<const int64_t> shape, VarKind kind) {
  proto::VarDesc desc;
  desc.mutable_type()->set_type(kind);
  VarType::Tensor& tensor = TensorOf(*desc.mutable_type());
  tensor.set_data_type(dtype);
  tensor.mutable_dims()->Assign(shape.begin(), shape.end());
  return {std::move(name), Encoded(std::move(desc))};
}

int Program::AddBlock(int parent) {
  const int index = static_cast<int>(blocks.size());
  OpBlock& block = blocks.emplace_back();
  block.header.set_idx(index);
  block.header.set_parent_idx(parent);
  return index;
}

Program EmptyProgramLike(const Program& origin) {
  Program program;
  if (origin.header.has_version()) *program.header.mutable_version() = origin.header.version();
  program.AddBlock(-1);
  return program;
}

std::string DataTypeName(DataType dtype) {
  const auto* facts = std::ranges::find(kDataTypes, dtype, &DataTypeFacts::dtype);
  return facts == kDataTypes.end() ? absl::StrCat("type", dtype) : facts->name;
}

std::optional<DataType> DataTypeNamed(absl::string_view name) {
  for (const DataTypeFacts& facts : kDataTypes) {
    if (name == facts.name) return facts.dtype;
  }
  return std::nullopt;
}

int DataTypeBytes(DataType dtype) {
  const auto* facts = std::ranges::find(kDataTypes, dtype, &DataTypeFacts::dtype);
  return facts == kDataTypes.end() ? 0 : facts->bytes;
}

std::optional<int64_t> ElementCount(std::span<const int64_t> shape) {
  int64_t count = 1;
  for (const int64_t dimension : shape) {
    if (dimension < 0 || __builtin_mul_overflow(count, dimension, &count) || count > kMaxElements) {
      return std::nullopt;
    }
  }
  return count;
}

}  // namespace blockmap

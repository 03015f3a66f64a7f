#include "plan/pir/json.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/match.h"
#include "base/one_of.h"
#include "base/status.h"

namespace blockmap::pir {
namespace {

using proto::VarType;

constexpr int kAdditionsVersion = 1;

constexpr std::array<std::pair<absl::string_view, DataType>, 14> kElementTypes = {{
    {"0.t_f32", VarType::FP32},
    {"0.t_f64", VarType::FP64},
    {"0.t_f16", VarType::FP16},
    {"0.t_bf16", VarType::BF16},
    {"0.t_i64", VarType::INT64},
    {"0.t_i32", VarType::INT32},
    {"0.t_i16", VarType::INT16},
    {"0.t_i8", VarType::INT8},
    {"0.t_ui8", VarType::UINT8},
    {"0.t_bool", VarType::BOOL},
    {"0.t_c64", VarType::COMPLEX64},
    {"0.t_c128", VarType::COMPLEX128},
    {"0.t_f8e4m3fn", VarType::FP8_E4M3FN},
    {"0.t_f8e5m2", VarType::FP8_E5M2},
}};

std::vector<int64_t> IntegersOf(const Json& list) {
  std::vector<int64_t> numbers;
  for (const Json& each : list.get_ref<const Json::array_t&>()) numbers.push_back(IntegerOf(each));
  return numbers;
}

Var OpaqueVar() {
  proto::VarDesc desc;
  desc.mutable_type()->set_type(VarType::RAW);
  return {"", Encoded(std::move(desc))};
}

// JSON has no infinity, so Paddle writes a word under another key.
double RealOf(const Json& typed) {
  if (!typed.contains("VD")) return typed.at("D").get<double>();
  const std::string& word = TextAt(typed, "VD");
  return word == "NaN" ? std::nan("") : word == "-INF" ? -HUGE_VAL : HUGE_VAL;
}

Attr ListAttr(const std::string& name, const Json::array_t& items) {
  proto::AttrDesc attr;
  attr.set_name(name);
  attr.set_type(proto::LONGS);
  for (const Json& item : items) {
    const std::string& kind = TextAt(item, "#");
    if (kind == "0.a_i32" || kind == "0.a_i64") {
      attr.add_longs(IntegerOf(item.at("D")));
    } else if (kind == "0.a_bool") {
      attr.set_type(proto::BOOLEANS);
      attr.add_bools(item.at("D").get<bool>());
    } else if (kind == "0.a_f32") {
      attr.set_type(proto::FLOATS);
      attr.add_floats(static_cast<float>(RealOf(item)));
    } else if (kind == "0.a_f64") {
      attr.set_type(proto::FLOAT64S);
      attr.add_float64s(RealOf(item));
    } else {
      attr.set_type(proto::STRINGS);
      attr.add_strings(kind == "0.a_str" ? TextAt(item, "D") : item.dump());
    }
  }
  return Attr(std::move(attr));
}

Json SlotsJson(const std::vector<Slot>& slots) {
  Json object = Json::object();
  for (const Slot& slot : slots) object[slot.name] = slot.args;
  return object;
}

std::vector<Slot> SlotsOf(const Json& object) {
  std::vector<Slot> slots;
  for (const auto& [name, args] : object.get_ref<const Json::object_t&>()) {
    slots.push_back({name, args.get<std::vector<std::string>>()});
  }
  return slots;
}

// Our own ops have attributes of just these four kinds.
Json OwnOpJson(const Additions::OwnOp& own) {
  Json attrs = Json::object();
  for (const Attr& attr : own.op.attrs) {
    const std::string& name = attr->name();
    attrs[name] = attr->type() == proto::STRING    ? Json(attr->s())
                  : attr->type() == proto::BOOLEAN ? Json(attr->b())
                  : attr->type() == proto::FLOAT64 ? Json(attr->float64())
                                                   : Json(own.op.GetInts(name));
  }
  return {{"before", own.before},
          {"type", own.op.type},
          {"inputs", SlotsJson(own.op.inputs)},
          {"outputs", SlotsJson(own.op.outputs)},
          {"attrs", std::move(attrs)}};
}

Additions::OwnOp OwnOpOf(const Json& json) {
  Op op = {.type = TextAt(json, "type"),
           .inputs = SlotsOf(json.at("inputs")),
           .outputs = SlotsOf(json.at("outputs"))};
  for (const auto& [name, value] : json.at("attrs").get_ref<const Json::object_t&>()) {
    op.attrs.push_back(value.is_string()    ? StringAttr(name, value.get<std::string>())
                       : value.is_boolean() ? BoolAttr(name, value.get<bool>())
                       : value.is_number()  ? DoubleAttr(name, value.get<double>())
                                            : LongsAttr(name, IntegersOf(value)));
  }
  return {static_cast<size_t>(IntegerOf(json.at("before"))), std::move(op)};
}

}  // namespace

int64_t IntegerOf(const Json& number) {
  return number.is_number_unsigned() ? static_cast<int64_t>(number.get<uint64_t>())
                                     : number.get_ref<const Json::number_integer_t&>();
}

std::optional<Var> ReadType(const Json& type) {
  const std::string& kind = TextAt(type, "#");
  if (kind == "NULL") return std::nullopt;
  if (kind != "0.t_dtensor") return OpaqueVar();
  const Json& data = type.at("D");
  const auto* element = std::ranges::find(kElementTypes, TextAt(data.at(0), "#"),
                                          [](const auto& each) { return each.first; });
  if (element == kElementTypes.end()) return OpaqueVar();
  return TensorVar("", element->second, IntegersOf(data.at(1)));
}

Json WriteType(const Var& tensor) {
  const auto* element = std::ranges::find(kElementTypes, tensor.dtype(),
                                          [](const auto& each) { return each.second; });
  const std::string kind(element == kElementTypes.end() ? "NULL" : element->first);
  const Shape shape(tensor.shape().begin(), tensor.shape().end());
  return {{"#", "0.t_dtensor"},
          {"D", Json::array({Json{{"#", kind}}, shape, "NCHW", Json::array(), 0})}};
}

std::optional<Attr> ReadAttribute(const Json& attribute) {
  const std::string& name = TextAt(attribute, "N");
  const Json& typed = attribute.at("AT");
  const std::string& kind = TextAt(typed, "#");
  if (IsOneOf(name, {"struct_name", "place", "op_role", "chunk_id"})) return std::nullopt;
  if (kind == "0.a_bool") return BoolAttr(name, typed.at("D").get<bool>());
  if (kind == "0.a_i32" || kind == "0.a_i64") return LongAttr(name, IntegerOf(typed.at("D")));
  if (kind == "0.a_f32") return FloatAttr(name, static_cast<float>(RealOf(typed)));
  if (kind == "0.a_f64") return DoubleAttr(name, RealOf(typed));
  if (kind == "0.a_str") return StringAttr(name, TextAt(typed, "D"));
  if (kind == "0.a_array") return ListAttr(name, ListAt(typed, "D"));
  if (kind == "1.a_intarray") return LongsAttr(name, IntegersOf(typed.at("D")));
  if (kind == "1.a_dtype") {
    const std::string& type = TextAt(typed, "D");
    if (absl::StartsWithIgnoreCase(type, "undefined")) return std::nullopt;
    if (const std::optional<DataType> dtype = DataTypeNamed(type)) return IntAttr(name, *dtype);
  }
  return StringAttr(name, typed.dump());
}

absl::StatusOr<Additions> ReadAdditions(const Json& additions) {
  if (const int64_t version = IntegerOf(additions.at("version")); version != kAdditionsVersion) {
    return BadInput("a later blockmap wrote it, in version ", version,
                    " of the format, and this one reads version ", kAdditionsVersion);
  }
  Additions read;
  read.stamp.set_fingerprint(TextAt(additions, "fingerprint"));
  read.stamp.set_program(TextAt(additions, "program"));
  for (const Json& each : ListAt(additions, "names")) {
    read.names[IntegerOf(each.at(0))] = each.at(1).get<std::string>();
  }
  for (const Json& each : ListAt(additions, "vars")) {
    const std::optional<Var> type = ReadType(each.at("type"));
    read.vars.push_back(type.value_or(OpaqueVar())
                            .WithName(TextAt(each, "name"))
                            .WithPersistable(each.at("persistable").get<bool>()));
  }
  for (const Json& each : ListAt(additions, "ops")) read.ops.push_back(OwnOpOf(each));
  return read;
}

Json WriteAdditions(const Additions& additions) {
  std::vector<std::pair<ValueId, std::string>> names(additions.names.begin(),
                                                     additions.names.end());
  std::ranges::sort(names);
  Json pairs = Json::array();
  for (const auto& [id, name] : names) pairs.push_back(Json::array({id, name}));
  Json vars = Json::array();
  for (const Var& var : additions.vars) {
    vars.push_back(
        {{"name", var.name}, {"type", WriteType(var)}, {"persistable", var.persistable()}});
  }
  Json ops = Json::array();
  for (const Additions::OwnOp& own : additions.ops) ops.push_back(OwnOpJson(own));
  return {{"version", kAdditionsVersion},
          {"fingerprint", additions.stamp.fingerprint()},
          {"program", additions.stamp.program()},
          {"names", std::move(pairs)},
          {"vars", std::move(vars)},
          {"ops", std::move(ops)}};
}

}  // namespace blockmap::pir

#include "plan/pir/constants.h"

#include <cmath>

#include "base/one_of.h"

namespace blockmap::pir {

Constants::Constants(const Source& source) : source_(source) {
  for (const Operation& op : source.document.ops) {
    for (const auto* ids : {&op.results, &op.changed}) {
      for (const ValueId id : *ids) {
        if (id != kNoValue) last_writers_[source.NameOf(id)] = &op;
      }
    }
  }
}

bool Constants::IsMadeBy(const Operation& op) const {
  if (!IsOneOf(op.name, {"pd_op.full", "pd_op.full_int_array", "pd_op.assign_value_"}) ||
      op.results.size() != 1 || op.results[0] == kNoValue) {
    return false;
  }
  // assign_value_ overwrites a tensor that a `full` has made for it.
  const auto is_scratch = [&](ValueId id) {
    return id != kNoValue && source_.ProducerOf(id).name == "pd_op.full";
  };
  const std::optional<Var>& type = source_.document.values.at(op.results[0]).type;
  return type && type->is_tensor() && std::ranges::all_of(op.operands, is_scratch) &&
         last_writers_.at(source_.NameOf(op.results[0])) == &op;
}

std::optional<Attr> Constants::AsAttribute(const std::string& name, ValueId id) const {
  if (id == kNoValue || !IsMadeBy(source_.ProducerOf(id))) return std::nullopt;
  const Operation& producer = source_.ProducerOf(id);
  const Op fill = {.attrs = producer.attrs};
  if (producer.name == "pd_op.full_int_array") return LongsAttr(name, fill.GetInts("value"));
  if (const proto::AttrDesc* values = fill.FindAttr("values")) {
    proto::AttrDesc list = *values;
    list.set_name(name);
    return Attr(std::move(list));
  }
  const Var& type = *source_.document.values.at(id).type;
  if (ElementCount(type.shape()) != 1) return std::nullopt;
  const double value = fill.GetFloat("value");
  if (type.dtype() == proto::VarType::FP32) return FloatAttr(name, static_cast<float>(value));
  const bool is_integer =
      type.dtype() == proto::VarType::INT32 || type.dtype() == proto::VarType::INT64;
  if (is_integer && std::abs(value) < 0x1p62) return LongAttr(name, static_cast<int64_t>(value));
  return DoubleAttr(name, value);
}

}  // namespace blockmap::pir

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/one_of.h"
#include "glog/logging.h"
#include "plan/pir/codec.h"
#include "plan/pir/constants.h"
#include "plan/pir/json.h"
#include "plan/pir/source.h"
#include "plan/program/edit.h"

namespace blockmap::pir {
namespace {

Json Typed(const char* name, const char* kind, Json data) {
  return {{"AT", {{"#", kind}, {"D", std::move(data)}}}, {"N", name}};
}

Json ResultFlag(const char* name) {
  return Typed(name, "0.a_array", Json::array({Json{{"#", "0.a_bool"}, {"D", true}}}));
}

// The names that a pass has replaced in one op.
class Renames {
 public:
  explicit Renames(const Op* raised) {
    if (raised != nullptr) pairs_ = raised->GetStrings(kRenamedAttribute);
  }
  bool empty() const { return pairs_.empty(); }
  const std::string& operator()(const std::string& name) const {
    for (size_t index = 0; index + 1 < pairs_.size(); index += 2) {
      if (pairs_[index] == name) return pairs_[index + 1];
    }
    return name;
  }

 private:
  std::vector<std::string> pairs_;
};

class Lowerer {
 public:
  explicit Lowerer(const Program& program)
      : program_(program),
        source_(*program.pir),
        document_(source_.document),
        constants_(source_),
        last_id_(document_.max_id),
        is_raised_(document_.ops.size(), false),
        is_written_(document_.ops.size(), false) {
    for (const Op& op : program.top().ops) {
      if (op.pir_op >= 0) is_raised_[op.pir_op] = true;
    }
    for (const Var& var : program.top().vars) declared_[var.name] = &var;
    for (int index = 0; index < std::ssize(document_.ops); ++index) {
      const Operation& op = document_.ops[index];
      for (const ValueId id : op.results) {
        if (id != kNoValue) first_writers_.try_emplace(source_.NameOf(id), index);
      }
      if (source_.IsImplied(op)) implied_[op.operands[0]] = index;
    }
  }

  std::string Run() && {
    for (const Op& op : program_.top().ops) {
      if (op.pir_op >= 0) {
        Write(op.pir_op, &op);
      } else if (absl::StartsWith(op.type, "blockmap_")) {
        AddOwn(op);
      } else {
        AddProduct(op);
      }
    }
    additions_.stamp = program_.header.blockmap_plan();
    for (const Var& var : program_.top().vars) {
      const bool is_listed = var.persistable() || named_by_own_.contains(var.name);
      if (is_listed && var.is_tensor()) additions_.vars.push_back(var);
    }
    return absl::StrCat(kAdditionsStart, WriteAdditions(additions_).dump(), R"(,"base_code":)",
                        document_.base_code,
                        R"(,"program":{"regions":[{"#":"region_0","blocks":[{"#":"block_0",)",
                        R"("args":[],"ops":[)", absl::StrJoin(ops_, ","), "]}]}]}}");
  }

 private:
  // The value that holds the variable at this point. What was left out in raising is written now.
  ValueId Current(const std::string& name) {
    if (const auto found = current_.find(name); found != current_.end()) return found->second;
    const auto first = first_writers_.find(name);
    const bool is_from_scope =
        first != first_writers_.end() && !document_.ops[first->second].source_name.empty();
    if (first == first_writers_.end() || (written_by_own_.contains(name) && !is_from_scope)) {
      AddData(*declared_.at(name));
    } else {
      Write(first->second, nullptr);
    }
    return current_.at(name);
  }

  void Note(Json& result, const std::string& name) {
    const ValueId id = IntegerOf(result.at("%"));
    current_[name] = id;
    types_[id] = result.at("TT");
    if (name != DefaultName(id)) additions_.names[id] = name;
  }

  Json NewResult(const Var& var) {
    Json result = {{"%", ++last_id_}, {"TT", WriteType(var)}};
    Note(result, var.name);
    return result;
  }

  // It is persistable so that Paddle takes it from the scope, where our op has left it.
  void AddData(const Var& var) {
    const Shape shape(var.shape().begin(), var.shape().end());
    const Json op = {{"#", "1.data"},
                     {"A", Json::array({Typed("name", "0.a_str", var.name),
                                        Typed("shape", "1.a_intarray", shape),
                                        Typed("dtype", "1.a_dtype", DataTypeName(var.dtype())),
                                        Typed("place", "1.a_place", Json::array({0, 0, ""}))})},
                     {"I", Json::array()},
                     {"O", Json::array({NewResult(var)})},
                     {"OA", Json::array({ResultFlag("persistable"), ResultFlag("stop_gradient")})}};
    ops_.push_back(op.dump());
  }

  void AddProduct(const Op& product) {
    CHECK_EQ(product.type, "elementwise_mul");
    const ValueId x = Current(product.Input("X"));
    const ValueId y = Current(product.Input("Y"));
    const Json op = {{"#", "1.multiply"},
                     {"A", Json::array()},
                     {"I", Json::array({Json{{"%", x}}, Json{{"%", y}}})},
                     {"O", Json::array({NewResult(*declared_.at(product.Output("Out")))})},
                     {"OA", Json::array({ResultFlag("stop_gradient")})}};
    ops_.push_back(op.dump());
  }

  void AddOwn(const Op& op) {
    ForEachArg(op.inputs, [&](const std::string& name) {
      if (!written_by_own_.contains(name)) Current(name);
      named_by_own_.insert(name);
    });
    ForEachArg(op.outputs, [&](const std::string& name) {
      written_by_own_.insert(name);
      named_by_own_.insert(name);
    });
    additions_.ops.push_back({ops_.size(), op});
  }

  ValueId OperandFor(ValueId id, const Renames& renames) {
    const int index = document_.values.at(id).producer;
    const Operation& producer = document_.ops[index];
    if (constants_.IsMadeBy(producer)) Write(index, nullptr);
    // Raising makes one op of a stack and its sum, whose inputs are the stack's members.
    const bool is_list =
        producer.name == kCombine || (producer.name == "pd_op.stack" && !is_raised_[index]);
    if (!is_list || renames.empty()) return Current(renames(source_.NameOf(id)));
    // Other ops may need the list as it was.
    Json list = Json::parse(producer.json);
    RedirectOperands(list, index, renames);
    const ValueId copy = ++last_id_;
    for (Json& result : list["O"]) result["%"] = copy;
    ops_.push_back(list.dump());
    return copy;
  }

  // Also those of the ops within its regions. An op can only use the values of those before
  // `index`.
  void RedirectOperands(Json& op, int index, const Renames& renames) {
    if (op.contains("I")) {
      for (Json& operand : op["I"]) {
        const ValueId id = IntegerOf(operand["%"]);
        const auto value = document_.values.find(id);
        if (value == document_.values.end() || value->second.producer >= index) continue;
        operand["%"] = OperandFor(id, renames);
      }
    }
    if (!op.contains("regions")) return;
    for (Json& region : op["regions"]) {
      for (Json& block : region["blocks"]) {
        for (Json& inner : block["ops"]) RedirectOperands(inner, index, renames);
      }
    }
  }

  void RedirectLookup(const Op& lookup, Json& op) {
    Json& operands = op["I"];
    for (size_t index = 0; index < operands.size(); ++index) {
      const std::string& name = lookup.Input(std::array{"Ids", "W", "Out@GRAD"}.at(index));
      if (!name.empty()) operands[index]["%"] = Current(name);
    }
    for (Json& attribute : op["A"]) {
      if (attribute["N"] == "padding_idx") attribute["AT"]["D"] = lookup.GetInt("padding_idx");
    }
  }

  void FollowDeclaration(Json& result, ValueId id) const {
    const auto var = declared_.find(source_.NameOf(id));
    const std::optional<Var>& read = document_.values.at(id).type;
    if (var != declared_.end() && read && read->is_tensor() && var->second->is_tensor() &&
        !std::ranges::equal(read->shape(), var->second->shape())) {
      result["TT"] = WriteType(*var->second);
    }
  }

  void ListMemberTypes(Json& combine) const {
    Json members = Json::array();
    for (const Json& operand : combine["I"]) {
      const auto type = types_.find(IntegerOf(operand["%"]));
      members.push_back(type == types_.end() ? Json{{"#", "NULL"}} : type->second);
    }
    for (Json& result : combine["O"]) result["TT"]["D"] = members;
  }

  // `raised` is null for an op that raising has left out.
  void Write(int index, const Op* raised) {
    const Operation& read = document_.ops[index];
    const Renames renames(raised);
    const bool is_copy = std::ranges::any_of(read.results, [&](ValueId id) {
      return id != kNoValue && renames(source_.NameOf(id)) != source_.NameOf(id);
    });
    if (!is_copy && is_written_[index]) return;
    if (!is_copy) is_written_[index] = true;
    Json op = Json::parse(read.json);
    if (raised != nullptr && IsOneOf(raised->type, {"lookup_table_v2", "lookup_table_v2_grad"})) {
      RedirectLookup(*raised, op);
    } else {
      RedirectOperands(op, index, renames);
    }
    if (read.name == kCombine) ListMemberTypes(op);
    for (size_t position = 0; position < read.results.size(); ++position) {
      const ValueId id = read.results[position];
      if (id == kNoValue) continue;
      Json& result = op["O"].is_array() ? op["O"][position] : op["O"];
      FollowDeclaration(result, id);
      if (is_copy) result["%"] = ++last_id_;
      Note(result, renames(source_.NameOf(id)));
    }
    ops_.push_back(op.dump());
    for (const ValueId id : read.results) {
      if (const auto found = implied_.find(id); found != implied_.end())
        Write(found->second, nullptr);
    }
  }

  const Program& program_;
  const Source& source_;
  const Document& document_;
  const Constants constants_;
  absl::flat_hash_map<absl::string_view, const Var*> declared_;
  absl::flat_hash_map<absl::string_view, int> first_writers_;
  absl::flat_hash_map<ValueId, int> implied_;  // The op that sets a variable to the value.

  ValueId last_id_;
  std::vector<bool> is_raised_;
  std::vector<bool> is_written_;
  std::vector<std::string> ops_;
  absl::flat_hash_map<std::string, ValueId> current_;
  absl::flat_hash_map<ValueId, Json> types_;
  absl::flat_hash_set<std::string> written_by_own_;
  absl::flat_hash_set<std::string> named_by_own_;
  Additions additions_;
};

}  // namespace

std::string Lower(const Program& program) { return Lowerer(program).Run(); }

}  // namespace blockmap::pir

#include "plan/pir/document.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "base/hash.h"
#include "base/json_reader.h"
#include "base/one_of.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/pir/json.h"
#include "plan/pir/signatures.h"
#include "plan/program/structure.h"

namespace blockmap::pir {
namespace {

// A region adds six levels, and a type within the innermost op has about ten.
constexpr int kMaxJsonDepth = 6 * (kMaxNesting + 1) + 16;
// So that there is room for the ids of the values that a plan adds.
constexpr ValueId kMaxId = ValueId{1} << 50;

template <typename... Pieces>
absl::Status Damaged(const Pieces&... pieces) {
  return BadInput("the PIR program is damaged: ", pieces...,
                  "; save it again with paddle.save(program, 'main.json')");
}

std::string FullName(absl::string_view name) {
  if (name == "p") return "builtin.parameter";
  if (absl::ConsumePrefix(&name, "0.")) return absl::StrCat("builtin.", name);
  if (absl::ConsumePrefix(&name, "1.")) return absl::StrCat(kPaddleDialect, name);
  if (absl::ConsumePrefix(&name, "2.")) return absl::StrCat("cf.", name);
  return std::string(name);
}

std::vector<ValueId> IdsAt(const Json& op, const char* key) {
  std::vector<ValueId> ids;
  for (const Json& each : ListAt(op, key)) ids.push_back(IntegerOf(each.at("%")));
  return ids;
}

bool IsMarkedPersistable(const Json& op, size_t result) {
  if (!op.contains("OA")) return false;
  for (const Json& each : ListAt(op, "OA")) {
    if (TextAt(each, "N") != "persistable") continue;
    const Json::array_t& flags = ListAt(each.at("AT"), "D");
    return result < flags.size() && flags[result].at("D").get<bool>();
  }
  return false;
}

bool IsOpOfTopBlock(std::span<const JsonStep> place) {
  return place.size() == 7 && place[0].key == "program" && place[1].key == "regions" &&
         place[3].key == "blocks" && place[5].key == "ops";
}

class DocumentReader {
 public:
  absl::StatusOr<Document> Read(absl::string_view text) && {
    const auto take = [this](std::span<const JsonStep> place, const Json& object) {
      // The version may explain a fault, so the reading goes on.
      if (IsOpOfTopBlock(place) && first_fault_.ok()) first_fault_ = Catching(object);
      return IsOpOfTopBlock(place);
    };
    const JsonDocument json = ReadJson(text, {.max_depth = kMaxJsonDepth, .take = take});
    if (json.fault) return Damaged(json.fault->message);
    try {
      RETURN_IF_ERROR(ReadOutside(json.root));
    } catch (const Json::exception&) {
      return Damaged("it lacks its `base_code`, or the one block of its `program`");
    }
    RETURN_IF_ERROR(first_fault_);
    return std::move(document_);
  }

 private:
  absl::Status ReadOutside(const Json& root) {
    const Json& base = root.at("base_code");
    if (TextAt(base, "magic") != "pir") return Damaged("its `magic` is not 'pir'");
    if (const int64_t version = IntegerOf(base.at("version")); version > kMaxVersion) {
      return BadInput("the program is in version ", version, " of PIR's format, and blockmap ",
                      "reads up to version ", kMaxVersion, "; save it with Paddle 3.0 to 3.3");
    }
    document_.base_code = base.dump();
    const Json::array_t& regions = ListAt(root.at("program"), "regions");
    if (regions.size() != 1 || ListAt(regions[0], "blocks").size() != 1 ||
        !ListAt(regions[0].at("blocks")[0], "ops").empty()) {
      return Damaged("it is not one block of ops");
    }
    if (root.contains("blockmap")) {
      ASSIGN_OR_RETURN(document_.additions, ReadAdditions(root.at("blockmap")));
    }
    return absl::OkStatus();
  }

  absl::Status Catching(const Json& op) {
    try {
      return ReadOperation(op);
    } catch (const Json::exception&) {
      return Damaged("op ", document_.ops.size(), " lacks a field, or has one of another type");
    }
  }

  absl::Status ReadOperation(const Json& json) {
    Operation op = {.name = FullName(TextAt(json, "#")), .json = json.dump()};
    RETURN_IF_ERROR(op.name == "builtin.parameter" ? ReadParameter(json, op) : ReadAny(json, op));
    if (std::ssize(document_.ops) + std::ssize(document_.values) >= kMaxOpsAndVars) {
      return BadInput("the program is past the limit of ", kMaxOpsAndVars, " ops and values");
    }
    document_.ops.push_back(std::move(op));
    return absl::OkStatus();
  }

  // It has a short form of its own.
  absl::Status ReadParameter(const Json& json, Operation& op) {
    op.source_name = json.at("A").at(3).get<std::string>();
    RETURN_IF_ERROR(AddResult(json.at("O"), /*is_persistable=*/true, op));
    return CheckSource(op);
  }

  absl::Status ReadAny(const Json& json, Operation& op) {
    op.operands = IdsAt(json, "I");
    for (const ValueId id : op.operands) {
      if (id == kNoValue) continue;
      const auto value = document_.values.find(id);
      if (value == document_.values.end()) {
        return Damaged(Describe(op), " reads %", id, ", which no earlier op makes");
      }
      if (op.name == kCombine && document_.ops[value->second.producer].name == kCombine) {
        return Damaged(Describe(op), " makes a list of lists");
      }
    }
    for (const Json& each : ListAt(json, "A")) {
      if (std::optional<Attr> attr = ReadAttribute(each)) op.attrs.push_back(*std::move(attr));
    }
    if (json.contains("regions")) RETURN_IF_ERROR(ReadRegions(json, op));
    for (const Json& result : ListAt(json, "O")) {
      RETURN_IF_ERROR(AddResult(result, IsMarkedPersistable(json, op.results.size()), op));
    }
    const Op named = {.attrs = op.attrs};
    if (IsOneOf(op.name, {"pd_op.data", "pd_op.feed"})) {
      op.source_name = named.GetString("name");
      return CheckSource(op);
    }
    if (IsOneOf(op.name, {"builtin.set_parameter", "builtin.shadow_output"})) {
      op.target_name = named.GetString("parameter_name") + named.GetString("output_name");
      if (op.operands.size() != 1 || op.operands[0] == kNoValue || op.target_name.empty() ||
          !document_.values.at(op.operands[0]).type) {
        return Damaged(Describe(op), " lacks its name or its value");
      }
    }
    return absl::OkStatus();
  }

  absl::Status CheckSource(const Operation& op) const {
    if (op.results.size() != 1 || op.results[0] == kNoValue || op.source_name.empty() ||
        !op.operands.empty() || !document_.values.at(op.results[0]).type) {
      return Damaged(Describe(op), " lacks its name or its type");
    }
    return absl::OkStatus();
  }

  absl::Status ReadRegions(const Json& json, Operation& op) {
    op.has_regions = true;
    RETURN_IF_ERROR(ReadWithin(json, op));
    for (std::vector<ValueId>* ids : {&op.captured, &op.changed}) {
      std::ranges::sort(*ids);
      ids->erase(std::unique(ids->begin(), ids->end()), ids->end());
    }
    // For the model's fingerprint.
    op.attrs.push_back(StringAttr("regions", HashText(StableHash(json.at("regions").dump()))));
    return absl::OkStatus();
  }

  absl::Status ReadWithin(const Json& holder, Operation& outermost) {
    for (const Json& region : ListAt(holder, "regions")) {
      for (const Json& block : ListAt(region, "blocks")) {
        for (const Json& inner : ListAt(block, "ops")) {
          RETURN_IF_ERROR(ReadInner(inner, outermost));
        }
      }
    }
    return absl::OkStatus();
  }

  absl::Status ReadInner(const Json& json, Operation& outermost) {
    const std::string name = FullName(TextAt(json, "#"));
    if (name == "builtin.parameter" || IsOptimizerNamed(name)) {
      return BadInput("op ", Quote(name), " stands within ", Describe(outermost),
                      "; make parameters and update them outside any cond or while_loop");
    }
    const std::vector<ValueId> operands = IdsAt(json, "I");
    const auto is_outer = [&](ValueId id) { return document_.values.contains(id); };
    std::ranges::copy_if(operands, std::back_inserter(outermost.captured), is_outer);
    const std::vector<ValueId> results = IdsAt(json, "O");
    for (size_t index = 0; index < results.size(); ++index) {
      RETURN_IF_ERROR(NoteId(results[index], outermost));
      const std::optional<size_t> operand = OperandChangedInPlace(name, index);
      if (operand && *operand < operands.size() && is_outer(operands[*operand])) {
        outermost.changed.push_back(operands[*operand]);
      }
    }
    return json.contains("regions") ? ReadWithin(json, outermost) : absl::OkStatus();
  }

  absl::Status NoteId(ValueId id, const Operation& op) {
    if (id < 0 || id > kMaxId || document_.values.contains(id)) {
      return Damaged(Describe(op), " makes %", id, ", which is taken or out of range");
    }
    document_.max_id = std::max(document_.max_id, id);
    return absl::OkStatus();
  }

  absl::Status AddResult(const Json& result, bool is_persistable, Operation& op) {
    const ValueId id = op.results.emplace_back(IntegerOf(result.at("%")));
    RETURN_IF_ERROR(NoteId(id, op));
    if (id == kNoValue) return absl::OkStatus();
    const Json& type = result.at("TT");
    if (absl::StartsWith(TextAt(type, "#"), "4.")) {
      return BadInput("the program is already distributed (", Describe(op), " has the type ",
                      Quote(TextAt(type, "#")), "); give the one-process program");
    }
    const auto [known, is_new] = types_.try_emplace(type.dump());
    if (is_new) known->second = ReadType(type);
    document_.values[id] = {static_cast<int>(document_.ops.size()), known->second, is_persistable};
    return absl::OkStatus();
  }

  std::string Describe(const Operation& op) const {
    return absl::StrCat("op ", document_.ops.size(), " ", Quote(op.name));
  }

  Document document_;
  absl::Status first_fault_;
  absl::flat_hash_map<std::string, std::optional<Var>> types_;  // So that equal ones are shared.
};

}  // namespace

bool StartsAsPir(absl::string_view start) {
  start = absl::StripLeadingAsciiWhitespace(absl::StripPrefix(start, "\xEF\xBB\xBF"));
  if (!absl::ConsumePrefix(&start, "{")) return false;
  start = absl::StripLeadingAsciiWhitespace(start);
  // A formatter may have put the keys in another order.
  return std::ranges::any_of(std::array{R"("base_code")", R"("program")", R"("blockmap")"},
                             [&](const char* key) { return absl::StartsWith(start, key); });
}

absl::StatusOr<Document> ParseDocument(absl::string_view text) {
  return DocumentReader().Read(text);
}

}  // namespace blockmap::pir

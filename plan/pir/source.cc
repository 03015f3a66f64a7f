#include "plan/pir/source.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "plan/pir/signatures.h"

namespace blockmap::pir {
namespace {

// For each value that is made in place, the first one with that memory.
class Aliases {
 public:
  explicit Aliases(const Document& document) : document_(document) {
    for (const Operation& op : document.ops) {
      for (size_t index = 0; index < op.results.size(); ++index) {
        const std::optional<size_t> operand = OperandChangedInPlace(op.name, index);
        if (!operand || *operand >= op.operands.size()) continue;
        // Paddle leaves the type of an optimizer's unused state undefined.
        Add(op.results[index], op.operands[*operand], /*has_any_type=*/IsOptimizerNamed(op.name));
      }
      if (op.name == kSplit && op.operands.size() == 1) AddMembers(op);
    }
  }

  ValueId RootOf(ValueId id) const {
    const auto found = roots_.find(id);
    return found == roots_.end() ? id : found->second;
  }

 private:
  // A feed is never written, and an op such as `reshape_` gives its result another type.
  void Add(ValueId result, ValueId operand, bool has_any_type = false) {
    if (result == kNoValue || operand == kNoValue) return;
    const Value& made = document_.values.at(result);
    const Value& root = document_.values.at(RootOf(operand));
    const bool is_feed = !document_.ops[root.producer].source_name.empty() && !root.is_persistable;
    if (!is_feed && made.type && root.type &&
        (has_any_type || made.type->desc.bytes() == root.type->desc.bytes())) {
      roots_[result] = RootOf(operand);
    }
  }

  // An op has changed a list in place, and this one takes the list apart.
  void AddMembers(const Operation& split) {
    const ValueId list = RootOf(split.operands[0]);
    if (list == split.operands[0]) return;
    const Operation& combine = document_.ops[document_.values.at(list).producer];
    if (combine.name != kCombine || combine.operands.size() != split.results.size()) return;
    for (size_t i = 0; i < split.results.size(); ++i) Add(split.results[i], combine.operands[i]);
  }

  const Document& document_;
  absl::flat_hash_map<ValueId, ValueId> roots_;
};

// A startup program computes a value and then sets a variable to it.
absl::flat_hash_map<ValueId, std::string> VariablesOfRoots(const Document& document,
                                                           const Aliases& aliases) {
  absl::flat_hash_map<ValueId, std::string> variables;
  absl::flat_hash_set<absl::string_view> taken;
  for (const Operation& op : document.ops) {
    if (op.source_name.empty()) continue;
    variables[op.results[0]] = op.source_name;
    taken.insert(op.source_name);
  }
  for (const Operation& op : document.ops) {
    if (!op.target_name.empty() && taken.insert(op.target_name).second) {
      variables.try_emplace(aliases.RootOf(op.operands[0]), op.target_name);
    }
  }
  return variables;
}

}  // namespace

std::string DefaultName(ValueId id) { return absl::StrCat("%", id); }

Source::Source(Document read) : document(std::move(read)) {
  const Aliases aliases(document);
  const absl::flat_hash_map<ValueId, std::string> variables = VariablesOfRoots(document, aliases);
  names.reserve(document.values.size());
  for (const auto& each : document.values) {
    const ValueId root = aliases.RootOf(each.first);
    const auto variable = variables.find(root);
    names[each.first] = variable == variables.end() ? DefaultName(root) : variable->second;
  }
  if (!document.additions) return;
  for (const auto& [id, name] : document.additions->names) {
    if (names.contains(id)) names[id] = name;
  }
}

}  // namespace blockmap::pir

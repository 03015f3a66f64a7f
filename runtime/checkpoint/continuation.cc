#include "runtime/checkpoint/continuation.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/keys.h"
#include "runtime/tensors/safetensors.h"

namespace blockmap::checkpoint {
namespace {

// A persistable of either side. Each of a hashed table's columns has the shape that a map gives it.
struct Entry {
  std::string dtype;
  Shape shape;
  PersistableClass kind = PersistableClass::kParameter;
  int64_t key_bytes = 0;   // Of a hashed table.
  bool is_served = false;  // These two are for the model's.
  bool is_updated = true;

  bool is_state() const {
    return kind == PersistableClass::kState || kind == PersistableClass::kReplicated;
  }
  std::string Text() const {
    if (key_bytes == 0) return absl::StrCat(dtype, " ", ShapeText(shape));
    return absl::StrCat("a hashed table of ", dtype, " [", shape.back(), "]");
  }
};
using Entries = std::map<std::string, Entry>;

// A variable with its optimizer's state, which goes by what its names add to the variable's.
struct Family {
  Entry entry;
  Entries states;
};

struct Families {
  std::map<std::string, Family> variables;
  Entries others;  // State that belongs to no variable, such as a schedule's counter.
};

// Checkpoints do not say whose state a tensor is. Optimizers name it after its parameter, as in
// `w@exp_avg` and `w_moment1_0`.
Families Group(const Entries& entries) {
  Families families;
  for (const auto& [name, entry] : entries) {
    if (!entry.is_state()) families.variables[name] = {entry};
  }
  for (const auto& [name, entry] : entries) {
    if (!entry.is_state()) continue;
    size_t end = name.find_last_of("@_");
    while (end != std::string::npos && !families.variables.contains(name.substr(0, end))) {
      end = end == 0 ? std::string::npos : name.find_last_of("@_", end - 1);
    }
    (end == std::string::npos ? families.others[name]
                              : families.variables[name.substr(0, end)].states[name.substr(end)]) =
        entry;
  }
  return families;
}

Entries EntriesOf(const Manifest& manifest) {
  Entries entries;
  for (const auto& [name, tensor] : manifest.tensors) {
    entries[name] = {DataTypeName(tensor.dtype), tensor.shape, tensor.kind};
  }
  for (const auto& [name, table] : manifest.tables) {
    const Entry own = {DataTypeName(table.dtype), {Hashing::kShards, table.columns[0].width}};
    for (const SavedColumn& column : table.columns) {
      (entries[column.name] = own).kind = PersistableClass::kState;
    }
    (entries[name] = own).key_bytes = table.row_bytes() + kIndexBytes;
  }
  return entries;
}

Entries EntriesOf(const BlockMap& map) {
  Entries entries;
  for (const Persistable& each : map.persistables) {
    if (each.dtype.empty()) continue;
    entries[each.name] = {each.dtype, each.shape, each.kind, 0, false, each.updates > 0};
  }
  for (const Variable& variable : map.variables) {
    Entry& entry = entries[variable.name];
    entry.is_served = true;
    entry.key_bytes = variable.hashing ? variable.hashing->key_bytes : 0;
  }
  return entries;
}

bool Covers(absl::string_view rule, absl::string_view name) {
  return absl::ConsumePrefix(&name, rule) && (name.empty() || name.front() == '.');
}

std::pair<std::string, std::string> SplitRename(const std::string& rename) {
  return absl::StrSplit(rename, absl::MaxSplits('=', 1));
}

// With `may_grow`, the model's may have more rows.
bool Fits(const Entry& saved, const Entry& wanted, bool may_grow) {
  if (saved.dtype != wanted.dtype || (saved.key_bytes == 0) != (wanted.key_bytes == 0) ||
      saved.shape.size() != wanted.shape.size()) {
    return false;
  }
  for (size_t i = 0; i < saved.shape.size(); ++i) {
    const bool has_grown = may_grow && i == 0 && saved.shape[0] < wanted.shape[0];
    if (saved.shape[i] != wanted.shape[i] && wanted.shape[i] >= 0 && !has_grown) return false;
  }
  return true;
}

// Half of another optimizer's state, such as its count of steps, would do harm.
bool HasSameState(const Family& saved, const Family& wanted) {
  const auto fits = [&](const auto& one, const auto& other) {
    return one.first == other.first &&
           Fits(one.second, other.second, other.second.shape == wanted.entry.shape);
  };
  return saved.entry.key_bytes == wanted.entry.key_bytes &&
         std::ranges::equal(saved.states, wanted.states, fits);
}

absl::Status CheckNamesExist(const ModelChanges& changes, const Families& saved,
                             const Families& model) {
  const auto check = [](const char* flag, const std::string& rule, const Families& side,
                        const char* whose) {
    const auto is_covered = [&](const auto& each) { return Covers(rule, each.first); };
    if (std::ranges::any_of(side.variables, is_covered) ||
        std::ranges::any_of(side.others, is_covered)) {
      return absl::OkStatus();
    }
    std::vector<std::string> names;
    for (const auto& each : side.variables) names.push_back(each.first);
    return BadInput(flag, ": ", whose, " has no variable ", Quote(rule), ", but ",
                    QuoteSome(names));
  };
  for (const std::string& name : changes.left_out) {
    RETURN_IF_ERROR(check("--leave-out", name, saved, "it"));
  }
  for (const std::string& rename : changes.renames) {
    RETURN_IF_ERROR(check("--rename", SplitRename(rename).first, saved, "it"));
    RETURN_IF_ERROR(check("--rename", SplitRename(rename).second, model, "the model"));
  }
  return absl::OkStatus();
}

// By the model's name, the checkpoint's. One that is renamed displaces one that has that name.
template <typename Saved>
absl::StatusOr<std::map<std::string, std::string>> SavedNames(const Saved& saved,
                                                              const ModelChanges& changes) {
  std::map<std::string, std::string> names;
  for (const auto& each : saved) {
    const std::optional<std::string> name = NameInModel(each.first, changes);
    if (!name) continue;
    const auto [taken, is_new] = names.try_emplace(*name, each.first);
    if (is_new || *name == each.first) continue;
    if (taken->second != *name) {
      return BadInput("--rename gives the name ", Quote(*name), " to both ", Quote(taken->second),
                      " and ", Quote(each.first));
    }
    taken->second = each.first;
  }
  return names;
}

absl::Status Keep(const std::string& name, const Family& wanted, const std::string& saved_name,
                  const Family& saved, Continuation& result) {
  const std::string shown =
      Quote(name) + (name == saved_name ? "" : ", once " + Quote(saved_name) + ",");
  if (!Fits(saved.entry, wanted.entry, wanted.entry.is_served)) {
    return BadInput(shown, " is ", saved.entry.Text(), " there and ", wanted.entry.Text(),
                    " in the model, and only the rows of a parameter can grow; to start it afresh, "
                    "add --leave-out ",
                    QuoteIfOdd(saved_name));
  }
  result.origins[name] = {saved_name, *ElementCount(saved.entry.shape)};
  std::string line = shown + " is kept";
  if (!Fits(saved.entry, wanted.entry, false)) {
    line = absl::StrCat(shown, " keeps its first ", Counted(saved.entry.shape[0], "row"),
                        ", and has grown to ", wanted.entry.shape[0]);
  }
  if (HasSameState(saved, wanted)) {
    for (const auto& [end, state] : saved.states) {
      result.origins[name + end] = {saved_name + end, *ElementCount(state.shape)};
    }
  } else if (!wanted.states.empty()) {
    line += "; its optimizer is another, and starts afresh";
  }
  (line == Quote(name) + " is kept" ? result.kept : result.changed).push_back(line);
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckModelChanges(const ModelChanges& changes) {
  std::set<std::string> named(changes.left_out.begin(), changes.left_out.end());
  if (named.contains("")) return BadInput("--leave-out is empty; give it a variable's name");
  for (const std::string& rename : changes.renames) {
    const auto [old_name, new_name] = SplitRename(rename);
    if (old_name.empty() || new_name.empty()) {
      return BadInput("--rename: write OLD=NEW, not ", Quote(rename));
    }
    if (!named.insert(old_name).second) {
      return BadInput("--rename: ", Quote(old_name), " is renamed or left out already");
    }
  }
  return absl::OkStatus();
}

// The longest rule counts, so that one layer may be left out of a module that is renamed.
std::optional<std::string> NameInModel(const std::string& saved, const ModelChanges& changes) {
  std::optional<std::string> name = saved;
  size_t longest = 0;
  const auto consider = [&](const std::string& rule, const std::optional<std::string>& target) {
    if (rule.size() <= longest || !Covers(rule, saved)) return;
    longest = rule.size();
    name = target ? std::optional(*target + saved.substr(longest)) : std::nullopt;
  };
  for (const std::string& rule : changes.left_out) consider(rule, std::nullopt);
  for (const std::string& rename : changes.renames) {
    consider(SplitRename(rename).first, SplitRename(rename).second);
  }
  return name;
}

absl::StatusOr<Continuation> MatchModel(const Manifest& manifest, const BlockMap& map,
                                        const ModelChanges& changes) {
  const Entries entries = EntriesOf(manifest);
  Continuation result = {manifest.model_fingerprint == map.model_fingerprint && changes.empty()};
  if (result.is_same_model) {
    for (const auto& [name, entry] : entries)
      result.origins[name] = {name, *ElementCount(entry.shape)};
    return result;
  }
  const Families saved = Group(entries);
  const Families model = Group(EntriesOf(map));
  RETURN_IF_ERROR(CheckModelChanges(changes));
  RETURN_IF_ERROR(CheckNamesExist(changes, saved, model));
  ASSIGN_OR_RETURN(auto names, SavedNames(saved.variables, changes));
  std::set<std::string> used;
  bool has_common_weights = false;
  std::vector<std::string> added;
  for (const auto& [name, wanted] : model.variables) {
    if (const auto found = names.find(name); found != names.end()) {
      RETURN_IF_ERROR(Keep(name, wanted, found->second, saved.variables.at(found->second), result));
      used.insert(found->second);
      // Trainers keep buffers, and also frozen weights of 16 bits.
      has_common_weights |= wanted.entry.kind != PersistableClass::kTrainer ||
                            wanted.entry.dtype.ends_with("float16");
    } else {
      result.changed.push_back(Quote(name) + " is new, and is initialised");
      added.push_back(name);
    }
  }
  std::vector<std::string> dropped;
  for (const auto& each : saved.variables) {
    if (used.contains(each.first)) continue;
    dropped.push_back(each.first);
    result.changed.push_back(
        absl::StrCat("the checkpoint's ", Quote(each.first), " is ",
                     NameInModel(each.first, changes) ? "not in the model" : "left out"));
  }
  if (!has_common_weights) {
    return BadInput("it has no parameter in common with the model. It has ", QuoteSome(dropped),
                    ", and the model ", QuoteSome(added), "; pair them with --rename OLD=NEW");
  }
  // A rate that no op updates is a constant of the program, which may have another now.
  ASSIGN_OR_RETURN(names, SavedNames(saved.others, changes));
  for (const auto& [name, wanted] : model.others) {
    const auto found = names.find(name);
    if (found == names.end() || !wanted.is_updated) continue;
    const Entry& entry = saved.others.at(found->second);
    if (Fits(entry, wanted, false))
      result.origins[name] = {found->second, *ElementCount(entry.shape)};
  }
  return result;
}

}  // namespace blockmap::checkpoint

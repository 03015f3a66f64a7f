#include "plan/map_text.h"

#include <span>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_format.h"
#include "base/text.h"
#include "plan/figures.h"
#include "plan/map_layout.h"
#include "plan/plan.h"

namespace blockmap {
namespace {

constexpr size_t kLineBytes = 100;

void AppendSection(std::string& text, absl::string_view title, absl::string_view body) {
  if (!body.empty()) absl::StrAppend(&text, "\n", title, "\n", body);
}

// Names under the headings that they share, in order of first appearance.
class NameGroups {
 public:
  void Add(const std::string& heading, const std::string& name) {
    const auto [place, added] = index_.try_emplace(heading, groups_.size());
    if (added) groups_.push_back({heading, {}});
    groups_[place->second].second.push_back(QuoteIfOdd(name));
  }

  std::string Text() const {
    std::string text;
    for (const auto& [heading, names] : groups_) {
      absl::StrAppend(&text, "  ", OneLine(heading), ":");
      size_t used = kLineBytes;
      for (const std::string& name : names) {
        const bool wrap = used + 2 + name.size() > kLineBytes;
        absl::StrAppend(&text, wrap ? "\n    " : "  ", name);
        used = (wrap ? 4 : used + 2) + name.size();
      }
      text += '\n';
    }
    return text;
  }

 private:
  absl::flat_hash_map<std::string, size_t> index_;
  std::vector<std::pair<std::string, std::vector<std::string>>> groups_;
};

std::string ReplicasText(const BlockMap& map) {
  int64_t short_blocks = 0;
  for (const Variable& variable : map.variables) {
    for (const Block& block : variable.blocks) {
      if (std::ssize(block.replicas) < map.replicas - 1) ++short_blocks;
    }
  }
  return absl::StrCat(map.replicas, " owners for each block",
                      short_blocks == 0 ? "" : ", but fewer for " + Counted(short_blocks, "block"));
}

std::string Summary(const BlockMap& map, const Balance& balance) {
  Columns lines("ll");
  if (!map.model_fingerprint.empty()) lines.Add({"model", QuoteIfOdd(map.model_fingerprint)});
  lines.Add({"job", absl::StrCat(Counted(std::ssize(map.pservers), "pserver"), ", ",
                                 Counted(map.trainers, "trainer"), ", ", Name(map.mode), ", ",
                                 Name(map.policy), ", ", Name(map.target))});
  if (map.replicas > 1) lines.Add({"replicas", ReplicasText(map)});
  if (!map.loss.empty()) {
    lines.Add({"loss", absl::StrCat(QuoteIfOdd(map.loss), ", a ", Name(map.loss_reduction))});
  }
  lines.Add({"served", absl::StrCat(Counted(std::ssize(map.variables), "variable"), " in ",
                                    Counted(balance.total.blocks, "block"), ", ",
                                    Counted(balance.total.elements, "element"), ", ",
                                    BytesText(balance.total.bytes))});
  lines.Add({"imbalance", absl::StrFormat("%.4f (fullest pserver / mean), lower bound %.4f",
                                          balance.imbalance, balance.lower_bound)});
  if (balance.has_traffic) {
    lines.Add({"traffic", absl::StrFormat("%.4f (busiest pserver / mean), lower bound %.4f",
                                          balance.traffic_imbalance, balance.traffic_lower_bound)});
  }
  if (!balance.idle.empty()) {
    lines.Add({"idle", absl::StrCat(balance.idle.size() == 1 ? "pserver " : "pservers ",
                                    IndexRanges(balance.idle))});
  }
  return lines.Text();
}

std::string Loads(const BlockMap& map, const Balance& balance) {
  Columns table("rrrrrl");
  table.Add({"pserver", "blocks", "elements", "bytes", "memory", "endpoint"});
  for (size_t j = 0; j < map.pservers.size(); ++j) {
    const Load& load = balance.pservers[j];
    table.Add({j, load.blocks, load.elements, BytesText(load.bytes),
               j < map.pserver_memory_bytes.size() ? BytesText(map.pserver_memory_bytes[j]) : "?",
               OneLine(map.pservers[j]) + (load.is_idle() ? " (idle)" : "")});
  }
  return table.Text();
}

std::string ReplicaLoads(const BlockMap& map, const Balance& balance) {
  if (map.replicas == 1) return "";
  Columns table("rrr");
  table.Add({"pserver", "blocks", "elements"});
  for (size_t j = 0; j < map.pservers.size(); ++j) {
    table.Add({j, balance.pservers[j].replica_blocks, balance.pservers[j].replica_elements});
  }
  return table.Text();
}

std::string Traffic(const BlockMap& map, const Balance& balance) {
  if (!balance.has_traffic) return "";
  std::vector<const Block*> busiest(map.pservers.size());
  for (const Variable& variable : map.variables) {
    for (const Block& block : variable.blocks) {
      const Block*& known = busiest[block.pserver];
      if (known == nullptr || known->traffic_bytes < block.traffic_bytes) known = &block;
    }
  }
  Columns table("rrrl");
  table.Add({"pserver", "bytes", "of these", "to and from"});
  for (size_t j = 0; j < busiest.size(); ++j) {
    if (busiest[j] == nullptr) continue;
    table.Add({j, BytesText(balance.pservers[j].traffic_bytes),
               BytesText(busiest[j]->traffic_bytes), QuoteIfOdd(busiest[j]->name)});
  }
  return table.Text();
}

const char* PushText(const Variable& variable) {
  if (variable.frozen()) return "never";
  return variable.push_rows ? "rows" : "all";
}

std::string Variables(const BlockMap& map) {
  Columns table("rrlllll");
  table.Add({"blocks", "bytes", "type", "shape", "push", "pull", "variable"});
  for (const Variable& variable : map.variables) {
    table.Add({variable.blocks.size(), BytesText(variable.elements() * variable.element_bytes()),
               QuoteIfOdd(variable.dtype), ShapeText(variable.shape), PushText(variable),
               variable.pull_rows ? "rows" : "all", QuoteIfOdd(variable.name)});
  }
  return table.Text();
}

std::string Blocks(std::span<const Variable> variables) {
  Columns table("rrrrrrl");
  table.Add({"id", "rows", "offset", "size", "bytes", "pserver", "block"});
  for (const Variable& variable : variables) {
    const int64_t element_bytes = variable.element_bytes();
    for (const Block& block : variable.blocks) {
      table.Add({block.id, RowsText(RowsOf(variable, block)), block.offset_elements,
                 block.size_elements, BytesText(block.size_elements * element_bytes),
                 OwnersText(block), QuoteIfOdd(block.name)});
    }
  }
  return table.Text();
}

std::string HashingText(const Variable& table) {
  const Hashing& rules = *table.hashing;
  std::string text = absl::StrCat(rules.key_bytes, " bytes a key");
  if (rules.admit_after > 1)
    absl::StrAppend(&text, ", admitted after ", rules.admit_after, " steps");
  if (rules.admit_probability < 1) {
    absl::StrAppend(&text, ", admitted with probability ", rules.admit_probability);
  }
  if (rules.evict_after > 0) {
    absl::StrAppend(&text, ", evicted after ", Counted(rules.evict_after, "idle step"));
  }
  if (rules.max_bytes == 0) return text + ", no cap, so memory grows past the estimate";
  return absl::StrCat(text, rules.evicts_when_full ? ", evicts at " : ", fails at ",
                      BytesText(rules.max_bytes));
}

std::string HashedTables(const BlockMap& map) {
  NameGroups groups;
  for (const Variable& variable : map.variables) {
    if (variable.hashing) groups.Add(HashingText(variable), variable.name);
  }
  return groups.Text();
}

std::string Reasons(const BlockMap& map, std::string Variable::*reason) {
  NameGroups groups;
  for (const Variable& variable : map.variables) {
    if (!(variable.*reason).empty()) groups.Add(variable.*reason, variable.name);
  }
  return groups.Text();
}

std::string OtherPersistables(const BlockMap& map) {
  using enum PersistableClass;
  NameGroups groups;
  for (const auto& [kind, meaning] : {std::pair{kState, "cut with its parameter"},
                                      {kReplicated, "whole on each pserver that needs it"},
                                      {kFrozen, "never written after startup"},
                                      {kTrainer, "kept by each trainer for itself"}}) {
    const std::string heading = absl::StrCat(Name(kind), ", ", meaning);
    for (const Persistable& each : map.persistables) {
      if (each.kind == kind) groups.Add(heading, each.name);
    }
  }
  return groups.Text();
}

}  // namespace

std::string BlockMapTable(const BlockMap& map) {
  const Balance balance = BalanceOf(map);
  std::string text =
      absl::StrCat("Block map ", QuoteIfOdd(map.fingerprint), "\n", Summary(map, balance));
  std::string warnings;
  for (const std::string& each : map.warnings)
    absl::StrAppend(&warnings, "  ", OneLine(each), "\n");
  AppendSection(text, "Warnings", warnings);
  AppendSection(text, "Pservers", Loads(map, balance));
  AppendSection(text, "Replicas that they hold besides", ReplicaLoads(map, balance));
  AppendSection(text, "Traffic in a step", Traffic(map, balance));
  AppendSection(text, "Variables", Variables(map));
  AppendSection(text, "Blocks", Blocks(map.variables));
  AppendSection(text, "Hashed tables, whose rows above are virtual shards", HashedTables(map));
  AppendSection(text, "Left whole", Reasons(map, &Variable::whole_reason));
  AppendSection(text, "Pulled whole", Reasons(map, &Variable::pulled_whole_reason));
  AppendSection(text, "Updated by trainers", Reasons(map, &Variable::trainer_update_reason));
  AppendSection(text, "Rounded in transit", Reasons(map, &Variable::transit_dtype));
  AppendSection(text, "Other persistables", OtherPersistables(map));
  return text;
}

std::string VariableTable(const Variable& variable) {
  std::string text = absl::StrCat(
      QuoteIfOdd(variable.name), ": ", QuoteIfOdd(variable.dtype), " ", ShapeText(variable.shape),
      " in ", Counted(std::ssize(variable.blocks), "block"), "\n", Blocks({&variable, 1}));
  if (variable.hashing) {
    absl::StrAppend(&text, "Hashed, so rows are virtual shards: ", HashingText(variable), "\n");
  }
  if (!variable.whole_reason.empty()) {
    absl::StrAppend(&text, "Left whole: ", OneLine(variable.whole_reason), "\n");
  }
  if (!variable.pulled_whole_reason.empty()) {
    absl::StrAppend(&text, "Pulled whole: ", OneLine(variable.pulled_whole_reason), "\n");
  }
  if (!variable.trainer_update_reason.empty()) {
    absl::StrAppend(&text, "Updated by trainers: ", OneLine(variable.trainer_update_reason), "\n");
  }
  return text;
}

}  // namespace blockmap

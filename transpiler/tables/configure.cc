#include "transpiler/tables/configure.h"

#include <algorithm>
#include <set>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "base/nearest.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/keys.h"
#include "plan/op_traits.h"
#include "transpiler/tables/rewrite.h"

namespace blockmap {
namespace {

// With fewer, chance alone would fill some shard long before the table.
constexpr int64_t kMinKeysOfAShard = 16;
constexpr int64_t kMaxSightings = 1'000'000'000;

// Each table of the top block, with the `entry` attributes of its lookups.
std::map<std::string, std::set<std::string>> FindTables(const Program& main) {
  std::map<std::string, std::set<std::string>> tables;
  for (const Var& var : main.top().vars) {
    if (var.persistable() && var.is_sparse()) tables[var.name];
  }
  for (const OpBlock& block : main.blocks) {
    for (const Op& op : block.ops) {
      if (!IsLookup(op)) continue;
      const std::string entry = op.GetString("entry");
      tables[op.Input("W")].insert(entry.empty() ? "none" : entry);
    }
  }
  std::map<std::string, std::set<std::string>> declared;
  for (const Var& var : main.top().vars) {
    const auto found = tables.find(var.name);
    if (found != tables.end() && var.persistable() && var.is_tensor() && !found->second.empty()) {
      declared.insert(*found);
    }
  }
  return declared;
}

absl::Status ReadEntry(const std::set<std::string>& entries, Hashing& hashing) {
  absl::string_view entry = *entries.begin();
  const bool is_known =
      entry == "none" ||
      (absl::ConsumePrefix(&entry, "count_filter_entry:") &&
       absl::SimpleAtoi(entry, &hashing.admit_after) && hashing.admit_after <= kMaxSightings) ||
      (absl::ConsumePrefix(&entry, "probability_entry:") &&
       absl::SimpleAtod(entry, &hashing.admit_probability) && hashing.admit_probability > 0 &&
       hashing.admit_probability <= 1);
  hashing.admit_after = std::max<int64_t>(hashing.admit_after, 1);
  if (is_known && entries.size() == 1) return absl::OkStatus();
  return BadInput(entries.size() > 1
                      ? "its lookups differ in their entry"
                      : "pservers cannot honour its entry " + Quote(*entries.begin()),
                  "; give it admit_after or admit_probability in --table-config");
}

absl::StatusOr<Hashing> MakeHashed(const TableConfig& config, const std::set<std::string>& entries,
                                   TableRewriter& table) {
  Hashing hashing;
  if (absl::Status read = ReadEntry(entries, hashing); !read.ok()) {
    if (!config.admit_after && !config.admit_probability) return read;
    hashing = {};
  }
  hashing.admit_after = config.admit_after.value_or(hashing.admit_after);
  hashing.admit_probability = config.admit_probability.value_or(hashing.admit_probability);
  hashing.evict_after = config.evict_after;
  hashing.max_bytes = config.max_bytes;
  hashing.evicts_when_full = config.evicts_when_full;
  ASSIGN_OR_RETURN(const int64_t row_bytes, table.MakeHashed());
  hashing.key_bytes = row_bytes + kIndexBytes;
  const int64_t least = kMinKeysOfAShard * Hashing::kShards * hashing.key_bytes;
  if (hashing.max_bytes != 0 && hashing.max_bytes < least) {
    return BadInput("its max_memory must be at least ", least, " bytes (", BytesText(least), ")");
  }
  return hashing;
}

absl::Status Configure(const TableConfig& config, const NameMaker& names, TableRewriter& table) {
  if (!config.hashed && !config.first_hashed_setting.empty()) {
    return BadInput(config.first_hashed_setting, " is for a hashed table; add \"hashed\": true");
  }
  if ((config.optimizer || config.learning_rate || config.bounds) && table.optimizer() == nullptr) {
    return BadInput("it is frozen, or not updated by one optimizer op, so it cannot be given an ",
                    "optimizer, a rate or bounds");
  }
  if (config.optimizer) table.ReplaceOptimizer(*config.optimizer, names);
  if (config.bounds) table.SetBounds(config.bounds->first, config.bounds->second);
  if (config.initializer) table.ReplaceInitializer(*config.initializer);
  return absl::OkStatus();
}

absl::Status NoSuchTable(const std::string& name,
                         const std::map<std::string, std::set<std::string>>& tables) {
  std::vector<absl::string_view> known;
  known.reserve(tables.size());
  for (const auto& each : tables) known.emplace_back(each.first);
  const absl::string_view nearest = Nearest(name, known);
  std::string hint = known.empty() ? "" : "; its first is " + Quote(known[0]);
  if (!nearest.empty()) hint = "; the nearest name is " + Quote(nearest);
  return BadInput("the program looks up no table ", Quote(name), hint);
}

}  // namespace

absl::StatusOr<TableRules> ConfigureTables(const TranspileOptions& options,
                                           absl::string_view config_text, const NameMaker& names,
                                           Program& main, Program& startup) {
  TableConfigs configs;
  if (!config_text.empty()) {
    ASSIGN_OR_RETURN(configs, ParseTableConfigs(config_text));
  }
  for (const std::string& name : options.hashed) configs[name].hashed = true;
  const std::map<std::string, std::set<std::string>> tables = FindTables(main);
  for (const Var& var : main.top().vars) {
    if (var.is_sparse() && tables.contains(var.name)) configs[var.name].hashed = true;
  }
  TableRules rules;
  if (configs.empty()) return rules;
  IndexedProgram indexed_main(main);
  IndexedProgram indexed_startup(startup);
  for (const auto& each : configs) {
    const std::string& name = each.first;
    const TableConfig& config = each.second;
    if (!tables.contains(name)) return NoSuchTable(name, tables);
    const std::string context = absl::StrCat(config.hashed ? "hashed " : "", "table ", Quote(name));
    if (options.target != Target::kNative) {
      return BadInput(context,
                      ": stock Paddle has neither hashed nor configured tables; leave out ",
                      "--target, or use an embedding with a real row count");
    }
    TableRewriter table(name, indexed_main, indexed_startup);
    if (table.declaration().is_sparse() && !config.optimizer && table.optimizer() != nullptr) {
      rules.warnings.push_back(absl::StrCat(
          "the sparse_embedding ", Quote(name), " trains with the program's op ",
          Quote(table.optimizer()->type), ", which Paddle's own pservers ignore for the optimizer ",
          "of their table configuration; give that one in --table-config"));
    }
    RETURN_IF_ERROR(InContext(context, Configure(config, names, table)));
    if (config.learning_rate) rules.rates[name] = *config.learning_rate;
    if (!config.hashed) continue;
    const absl::StatusOr<Hashing> hashing = MakeHashed(config, tables.at(name), table);
    RETURN_IF_ERROR(InContext(context, hashing.status()));
    rules.hashing[name] = *hashing;
  }
  std::move(indexed_main).Finish();
  std::move(indexed_startup).Finish();
  return rules;
}

void ApplyTableRules(const TableRules& rules, Model& model) {
  for (Variable& variable : model.map.variables) {
    if (rules.hashing.contains(variable.name)) variable.hashing = rules.hashing.at(variable.name);
    if (rules.rates.contains(variable.name)) variable.own_rate = rules.rates.at(variable.name);
  }
  for (Op& op : model.update.top().ops) {
    if (rules.rates.empty() || !IsOptimizer(op)) continue;
    const auto rate = rules.rates.find(op.Input("Param"));
    if (rate != rules.rates.end()) op.SetAttr(DoubleAttr(kOwnRateAttribute, rate->second));
  }
  model.map.warnings.insert(model.map.warnings.end(), rules.warnings.begin(), rules.warnings.end());
}

}  // namespace blockmap

// Applies --hashed, --table-config and what a sparse_embedding asks for.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "blockmap/transpile.h"
#include "plan/program/edit.h"
#include "transpiler/analysis/model.h"

namespace blockmap {

// What may change when a job resumes, and so stays out of the model's fingerprint.
struct TableRules {
  std::map<std::string, Hashing> hashing;
  std::map<std::string, double> rates;
  std::vector<std::string> warnings;
};

// Before the model is built: rewrites tables' optimizers, initializers and shapes. `config_text` is
// what ReadTableConfigText gave.
absl::StatusOr<TableRules> ConfigureTables(const TranspileOptions& options,
                                           absl::string_view config_text, const NameMaker& names,
                                           Program& main, Program& startup);

void ApplyTableRules(const TableRules& rules, Model& model);

}  // namespace blockmap

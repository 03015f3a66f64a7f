// The file of --table-config. docs/tables.md defines it.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace blockmap {

// What is absent stays as the program has it.
struct TableConfig {
  struct Optimizer {
    std::string name;
    std::map<std::string, double> settings;  // All that it has.
  };
  struct Initializer {
    std::string op;
    std::map<std::string, double> attributes;
  };

  bool hashed = false;
  std::optional<Optimizer> optimizer;
  std::optional<double> learning_rate;
  std::optional<Initializer> initializer;
  std::optional<std::pair<double, double>> bounds;

  std::optional<int64_t> admit_after;
  std::optional<double> admit_probability;
  int64_t evict_after = 0;
  int64_t max_bytes = 0;
  bool evicts_when_full = false;
  std::string first_hashed_setting;  // The name of one that only a hashed table can have.
};

using TableConfigs = std::map<std::string, TableConfig>;

absl::StatusOr<TableConfigs> ParseTableConfigs(absl::string_view text);
// The file's text, which ParseTableConfigs accepts. Empty for an empty path.
absl::StatusOr<std::string> ReadTableConfigText(const std::filesystem::path& path);

}  // namespace blockmap

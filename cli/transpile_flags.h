// The flags of `transpile`, which commands that transpile first share.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "blockmap/transpile.h"
#include "cli/command.h"

namespace blockmap::cli {

struct TranspileFlags {
  std::string main;
  std::string startup;
  std::string pservers;
  std::optional<int64_t> trainers;
  std::optional<int64_t> replicas = 1;
  std::string mode = "sync";
  std::string policy = "balanced";
  std::string target = "native";
  std::optional<int64_t> min_block_size = TranspileOptions().min_block_elements;
  std::string profile;
  std::string previous;
  std::string pserver_memory;
  std::string loss_reduction;
  std::string dump_dir;
  std::vector<std::string> hashed;
  std::string table_config;
  std::string transit_dtype;

  void Declare(Flags& flags);
  absl::StatusOr<TranspileOptions> Options() const;
};

}  // namespace blockmap::cli

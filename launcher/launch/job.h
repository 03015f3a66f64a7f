// What `blockmap launch` is asked to run, before and after it is checked.
#pragma once

#include <chrono>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "plan/plan.h"
#include "runtime/pserver/pserver.h"

namespace blockmap::launcher {

// docs/launch.md and docs/clusters.md have the flags of the same names.
struct LaunchOptions {
  std::string pservers;
  std::optional<int64_t> trainers;
  std::optional<int64_t> replicas;
  std::filesystem::path plan;
  std::vector<std::string> command;
  std::string pserver_command;
  std::vector<std::string> params;
  std::vector<std::string> trainer_params;
  std::vector<std::string> pserver_params;
  std::vector<std::string> env;
  PserverOptions pserver;  // Less its place in the job.
  bool pservers_use_gpus = false;
  bool no_checkpoints = false;

  std::filesystem::path log_dir;
  int64_t max_restarts = 0;
  std::optional<int64_t> max_bytes;
  std::chrono::milliseconds grace;
  bool stops_on_usr1 = false;

  std::filesystem::path hosts;
  std::string ssh;
  std::string interface;
  std::string only;
};

struct UserVariable {
  std::string name;
  std::string value;
  bool is_from_shell = false;  // Such a value may be a secret.
};

struct LaunchJob {
  LaunchOptions options;
  int pservers = 0;
  int trainers = 0;
  std::vector<std::string> endpoints;  // Empty if they are ours to choose.
  std::optional<Plan> plan;            // For that trainer count.
  std::vector<std::string> trainer_words;
  std::vector<std::string> pserver_words;  // Empty for our own.
  std::vector<UserVariable> variables;
  // If the checkpoints' folder is of our choosing: what it keeps, as words for a message.
  std::string saved_by_default;

  bool has_our_pservers() const { return pserver_words.empty(); }
  bool has_our_trainers() const;
  // The --weights of our own trainers. Empty if they have none, or are not ours.
  std::filesystem::path weights_file() const;
  // Whether the trainers' command has the folder of --plan, and so ignores the bound plan.
  bool command_names_plan() const;
  bool saves() const { return !options.pserver.checkpoints.folder.empty(); }
};

// Changes nothing on disk.
absl::StatusOr<LaunchJob> CheckLaunch(LaunchOptions options);

}  // namespace blockmap::launcher

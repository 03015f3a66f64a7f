// The arguments and variables of one process of a launched job, whichever back end starts it.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "launcher/job/membership.h"
#include "launcher/launch/job.h"
#include "launcher/launch/torchrun_variables.h"
#include "launcher/process/process.h"

namespace blockmap::launcher {

// As one machine sees them. What it lacks is empty.
struct JobFiles {
  std::filesystem::path executable;
  std::filesystem::path plan;
  std::filesystem::path credentials;
  std::filesystem::path log_dir;
};

// The numbers are text, since Kubernetes fills them in itself.
struct ProcessSlot {
  Role role;
  std::string index;
  std::string local_rank;
  std::string address;
  std::string port = "0";
  std::string listen;  // A pserver's, if not its endpoint.
  int threads = 0;
  bool joins = false;  // A pserver's.
  JobFiles files;
  TorchrunWorker torchrun;  // A trainer's.
};

// What all slots have in common.
struct JobStart {
  std::string id;
  std::vector<std::string> endpoints;
  bool resumes = false;
  bool replaces_trainers = false;
  TorchrunJob torchrun;
};

// Sets the name, the arguments, the variables and whether it is ours.
Command RoleCommand(const LaunchJob& job, const JobStart& start, const ProcessSlot& slot);

// Those that --env may not replace. torchrun's are not among them.
bool IsSetByLaunch(absl::string_view variable);

}  // namespace blockmap::launcher

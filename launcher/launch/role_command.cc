#include "launcher/launch/role_command.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "launcher/job/commands.h"
#include "launcher/remote/node_resources.h"

namespace blockmap::launcher {
namespace {

// Left over from another job, Paddle's older names would contradict ours. Stock Paddle's gRPC would
// send its traffic to the proxies.
constexpr std::array kRemoved = {
    "PADDLE_TRAINING_ROLE",   "PADDLE_INIT_PSERVERS", "PADDLE_PSERVER_IPS", "PADDLE_INIT_PORT",
    "PADDLE_PSERVER_PORT",    "PADDLE_CURRENT_IP",    "TRAINERS",           "PADDLE_TRAINERS",
    "PADDLE_INIT_TRAINER_ID", "http_proxy",           "https_proxy"};

// An empty value removes the variable.
std::vector<std::pair<const char*, std::string>> JobVariables(int trainers, const JobStart& start,
                                                              const ProcessSlot& slot) {
  const bool is_pserver = slot.role == Role::kPserver;
  return {{"TRAINING_ROLE", is_pserver ? "PSERVER" : "TRAINER"},
          {"PADDLE_PSERVERS_IP_PORT_LIST", absl::StrJoin(start.endpoints, ",")},
          {"PADDLE_TRAINERS_NUM", absl::StrCat(trainers)},
          {"POD_IP", slot.address},
          {"PADDLE_PORT", slot.port},
          {"PADDLE_TRAINER_ID", is_pserver ? "" : slot.index},
          {"BLOCKMAP_PSERVER_ID", is_pserver ? slot.index : ""},
          {"LOCAL_RANK", slot.local_rank},
          {kPlanVariable, slot.files.plan},
          {"BLOCKMAP_CREDENTIALS", slot.files.credentials},
          {"BLOCKMAP_LOG_DIR", slot.files.log_dir},
          {kJobIdVariable, start.id}};
}

std::vector<std::string> OurPserverWords(const LaunchJob& job, const JobStart& start,
                                         const ProcessSlot& slot) {
  PserverOptions options = job.options.pserver;
  options.job.plan = slot.files.plan;
  options.job.credentials = slot.files.credentials;
  options.job.pservers = start.endpoints;
  options.job.trainers = job.trainers;
  options.listen = slot.listen;
  options.joins = slot.joins;
  options.replaces_trainers = start.replaces_trainers;
  options.checkpoints.resume |= start.resumes && job.saves();
  if (options.threads == 0) options.threads = slot.threads;
  std::vector<std::string> words = PserverArguments(slot.files.executable, options);
  *std::ranges::find(words, "--index=0") = "--index=" + slot.index;
  if (job.options.pservers_use_gpus) words.emplace_back("--device=cuda");
  return words;
}

}  // namespace

Command RoleCommand(const LaunchJob& job, const JobStart& start, const ProcessSlot& slot) {
  Command command;
  if (slot.role == Role::kPserver) {
    command.name = "pserver " + slot.index;
    command.is_ours = job.has_our_pservers();
    command.arguments = command.is_ours ? OurPserverWords(job, start, slot) : job.pserver_words;
  } else {
    command.name = "trainer " + slot.index;
    command.is_ours = job.has_our_trainers();
    command.arguments = job.trainer_words;
  }
  command.variables.assign(kRemoved.begin(), kRemoved.end());
  for (const auto& [name, value] : JobVariables(job.trainers, start, slot)) {
    command.variables.push_back(value.empty() ? name : absl::StrCat(name, "=", value));
  }
  if (slot.role == Role::kTrainer) {
    std::ranges::copy(TorchrunVariables(start.torchrun, slot.torchrun, slot.index),
                      std::back_inserter(command.variables));
    // Paddle takes its GPU from this one, and never reads LOCAL_RANK.
    command.variables.push_back("FLAGS_selected_gpus=" + slot.local_rank);
    if (const std::optional<int64_t> replicas = job.options.replicas) {
      command.variables.push_back(absl::StrCat("BLOCKMAP_REPLICAS=", *replicas));
    }
    const std::filesystem::path& trace = job.options.pserver.job.trace;
    command.variables.push_back(trace.empty() ? "BLOCKMAP_TRACE"
                                              : "BLOCKMAP_TRACE=" +
                                                    std::filesystem::absolute(trace).string());
  }
  command.variables.emplace_back("PYTHONUNBUFFERED=1");
  // --v and --vmodule set these, and other machines do not inherit this environment.
  for (const char* name : {"GLOG_v", "GLOG_vmodule"}) {
    if (const char* value = std::getenv(name)) {
      command.variables.push_back(absl::StrCat(name, "=", value));
    }
  }
  for (const UserVariable& variable : job.variables) {
    std::erase_if(command.variables, [&](const std::string& old) {
      return old.substr(0, old.find('=')) == variable.name;
    });
    command.variables.push_back(variable.name + "=" + variable.value);
  }
  return command;
}

bool IsSetByLaunch(absl::string_view variable) {
  return std::ranges::any_of(JobVariables(0, {}, {}),
                             [&](const auto& each) { return variable == each.first; });
}

}  // namespace blockmap::launcher

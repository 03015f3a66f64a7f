#include "launcher/launch/job.h"

#include <algorithm>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "base/log.h"
#include "base/status.h"
#include "base/text.h"
#include "launcher/launch/params.h"
#include "launcher/launch/replicas.h"
#include "launcher/launch/role_command.h"
#include "launcher/process/shell.h"
#include "plan/bind.h"
#include "plan/endpoints.h"
#include "plan/folder.h"
#include "runtime/transport/credentials.h"

namespace blockmap::launcher {
namespace {

absl::StatusOr<Params> ParseAll(const char* flag, const std::vector<std::string>& texts) {
  Params all;
  for (const std::string& text : texts) {
    const absl::StatusOr<Params> params = ParseParams(text);
    RETURN_IF_ERROR(InContext(flag, params.status()));
    all.insert(all.end(), params->begin(), params->end());
  }
  return all;
}

absl::Status TakeCommands(LaunchJob& job) {
  const LaunchOptions& options = job.options;
  if (options.command.empty() || options.command[0].empty()) {
    return BadInput("give the trainers' command after --, as in: -- python train.py");
  }
  ASSIGN_OR_RETURN(const Params common, ParseAll("--params", options.params));
  ASSIGN_OR_RETURN(const Params trainers, ParseAll("--trainer-params", options.trainer_params));
  ASSIGN_OR_RETURN(const Params pservers, ParseAll("--pserver-params", options.pserver_params));
  job.trainer_words = options.command;
  std::ranges::copy(ParamWords(OverrideParams(common, trainers)),
                    std::back_inserter(job.trainer_words));
  if (!options.pserver_command.empty()) {
    job.pserver_words =
        ShellCommand(options.pserver_command, ParamWords(OverrideParams(common, pservers)));
  } else if (!pservers.empty()) {
    LogWarning("launch", "--pserver-params is unused, since there is no --pserver-command");
  }
  return absl::OkStatus();
}

absl::StatusOr<UserVariable> ParseVariable(const std::string& text) {
  const std::string name = text.substr(0, text.find('='));
  const auto is_in_name = [](char c) { return absl::ascii_isalnum(c) || c == '_'; };
  if (name.empty() || absl::ascii_isdigit(name[0]) || !std::ranges::all_of(name, is_in_name)) {
    return BadInput("--env: ", Quote(name), " is not a variable's name; write NAME=VALUE or NAME");
  }
  if (IsSetByLaunch(name)) return BadInput("--env: launch sets ", name, " itself; leave it out");
  if (name != text) return UserVariable{name, text.substr(name.size() + 1)};
  const char* const value = std::getenv(name.c_str());
  if (value == nullptr)
    return BadInput("--env: ", name, " is not set here; write ", name, "=VALUE");
  return UserVariable{name, value, true};
}

absl::Status TakeCounts(LaunchJob& job) {
  const LaunchOptions& options = job.options;
  if (!options.plan.empty()) {
    ASSIGN_OR_RETURN(job.plan, ReadPlan(options.plan));
    job.pservers = static_cast<int>(job.plan->map.pservers.size());
    job.trainers = job.plan->map.trainers;
  } else if (options.pservers.empty() || !options.trainers) {
    return BadInput("give --pservers and --trainers, or a --plan to take them from");
  }
  if (!options.pservers.empty()) {
    ASSIGN_OR_RETURN(job.endpoints, ParseEndpoints(options.pservers));
    job.pservers = static_cast<int>(job.endpoints.size());
    if (!absl::StrContains(options.pservers, ':')) job.endpoints.clear();
  }
  if (options.trainers > kMaxTrainers) return BadInput("--trainers: give at most ", kMaxTrainers);
  job.trainers = static_cast<int>(options.trainers.value_or(job.trainers));
  return job.plan ? BindCounts(job.plan->map, job.pservers, job.trainers) : absl::OkStatus();
}

absl::Status TakeReplicas(LaunchJob& job) {
  const std::optional<int64_t> replicas = job.options.replicas;
  if (!replicas) return absl::OkStatus();
  if (*replicas > job.pservers) {
    return BadInput("--replicas ", *replicas, " needs as many pservers, and the job has ",
                    job.pservers);
  }
  if (!job.plan) return absl::OkStatus();
  if (*replicas != job.plan->map.replicas && job.command_names_plan()) {
    return BadInput("--replicas changes the plan, and the trainers' command names the old one; ",
                    "leave it out there, since launch sets ", kPlanVariable);
  }
  return SetReplicas(*job.plan, *replicas);
}

absl::Status CheckPservers(const LaunchJob& job) {
  const LaunchOptions& options = job.options;
  if (options.stops_on_usr1 && !job.saves()) return BadInput("--stop-on-usr1 needs --checkpoints");
  if (!transport::CredentialsPath(options.pserver.job).empty()) {
    RETURN_IF_ERROR(
        transport::ReadCredentials(transport::CredentialsPath(options.pserver.job)).status());
  }
  if (!job.has_our_pservers()) return absl::OkStatus();
  PserverOptions pserver = options.pserver;
  if (CheckpointOptions& saving = pserver.checkpoints; !job.saves()) {
    if (saving.every || saving.resume) {
      return BadInput("--checkpoint-every and --resume need --checkpoints FOLDER");
    }
    saving.folder = "default";  // --continue-from needs one, and is given it when the job starts.
  }
  if (!job.plan) {
    return CheckPserverOptions(pserver, {.mode = Mode::kAsync, .pservers = {""}});
  }
  if (job.plan->map.target != Target::kNative) {
    return BadInput("the plan in ", Quote(options.plan.string()), " is for stock Paddle; give a ",
                    "--pserver-command that runs it, or transpile again without --target");
  }
  return CheckPserverOptions(pserver, job.plan->map);
}

absl::Status CheckPart(const LaunchJob& job) {
  const LaunchOptions& options = job.options;
  if (options.only.empty()) return absl::OkStatus();
  if (job.endpoints.empty()) {
    return BadInput("with --only, all launchers must be given the same --pservers HOST:PORT,...");
  }
  if (options.max_restarts > 0) {
    return BadInput(
        "a launcher with --only cannot restart the whole job; leave out --max-restarts");
  }
  const JobOptions& ours = options.pserver.job;
  if (job.has_our_pservers() && !ours.insecure && transport::CredentialsPath(ours).empty()) {
    return BadInput("with --only, all launchers need the same --credentials; make a file with ",
                    "`blockmap credentials`, or add --insecure to let anyone in");
  }
  return absl::OkStatus();
}

}  // namespace

bool LaunchJob::has_our_trainers() const {
  return trainer_words.size() > 1 &&
         std::filesystem::path(trainer_words[0]).filename() == "blockmap" &&
         trainer_words[1] == "trainer";
}

bool LaunchJob::command_names_plan() const {
  return plan && std::ranges::any_of(trainer_words, [&](const std::string& word) {
           std::error_code absent;
           return std::filesystem::equivalent(word.substr(word.find('=') + 1), options.plan,
                                              absent);
         });
}

std::filesystem::path LaunchJob::weights_file() const {
  if (!has_our_trainers()) return {};
  for (size_t i = 1; i < trainer_words.size(); ++i) {
    absl::string_view word = trainer_words[i];
    if (trainer_words[i - 1] == "--weights" || absl::ConsumePrefix(&word, "--weights=")) {
      return std::string(word);
    }
  }
  return {};
}

absl::StatusOr<LaunchJob> CheckLaunch(LaunchOptions options) {
  LaunchJob job = {std::move(options)};
  if (job.options.log_dir.empty()) return BadInput("--log-dir is empty; write . for this folder");
  RETURN_IF_ERROR(TakeCommands(job));
  for (const std::string& text : job.options.env) {
    ASSIGN_OR_RETURN(UserVariable variable, ParseVariable(text));
    std::erase_if(job.variables,
                  [&](const UserVariable& old) { return old.name == variable.name; });
    job.variables.push_back(std::move(variable));
  }
  RETURN_IF_ERROR(TakeCounts(job));
  RETURN_IF_ERROR(TakeReplicas(job));
  RETURN_IF_ERROR(CheckPservers(job));
  RETURN_IF_ERROR(CheckPart(job));
  return job;
}

}  // namespace blockmap::launcher

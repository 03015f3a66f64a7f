// The flags that `train` and `launch` share with `pserver` and `trainer`. Their defaults are the
// runtime's.
#pragma once

#include <chrono>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "cli/command.h"
#include "launcher/job/duration.h"
#include "launcher/job/membership.h"
#include "plan/plan_lock.h"
#include "runtime/pserver/pserver.h"
#include "runtime/trainer/trainer.h"

namespace blockmap::cli {

absl::StatusOr<std::chrono::milliseconds> DurationFlag(const char* name, const std::string& text);
// Absent for an empty text.
absl::StatusOr<std::optional<int64_t>> BytesFlag(const char* name, const std::string& text);

// For both roles.
struct JobFlags {
  std::optional<int64_t> seed;
  std::string init;
  std::optional<int64_t> log_every = TrainerOptions().log_every;
  std::string transport = "auto";
  std::string connect_timeout = launcher::DurationText(JobOptions().connect_timeout);
  std::string failure_timeout = launcher::DurationText(JobOptions().failure_timeout);
  std::string step_timeout;
  std::string trace;
  std::string credentials;
  bool insecure = false;

  void Declare(Flags& flags);
  void DeclareTransport(Flags& flags);  // A part of the above.
  absl::StatusOr<JobOptions> Options() const;
};

struct PserverFlags {
  std::optional<int64_t> staleness;
  std::optional<int64_t> threads;
  std::string device = "cpu";
  std::optional<int64_t> checkpoint_every;
  std::optional<int64_t> keep = CheckpointOptions().keep;
  bool resume = false;
  std::string continue_from;
  ModelChanges model_changes;
  std::string prometheus;
  std::string write_profile;

  void Declare(Flags& flags);
  void DeclareDevice(Flags& flags);  // A part of the above.
  absl::StatusOr<PserverOptions> Options(const JobFlags& job) const;
};

// For pservers whose job has no folder of a run.
struct SavingFlags {
  std::string checkpoints;
  std::string memory;
  bool only_for_tables = false;
  bool only_if_trained = false;
  std::string resume_job;

  void Declare(Flags& flags);
  void DeclareFolder(Flags& flags);  // A part of the above.
  // With --resume-job it may mark the folder as this job's.
  absl::Status AddTo(CheckpointOptions& options) const;
};

struct TrainerFlags {
  std::string data;
  std::string eval_data;
  std::optional<int64_t> batch_size;
  std::optional<int64_t> steps;
  std::optional<int64_t> epochs;
  bool shuffle = false;
  std::string learning_rate;

  void Declare(Flags& flags, Flags::Need need_data);
  absl::StatusOr<TrainerOptions> Options(const JobFlags& job) const;
};

// For a process that is started alone.
struct ProcessFlags {
  launcher::Role role;
  std::string plan;
  launcher::MembershipFlags membership;
  std::string metrics;
  bool joins = false;  // A plan then only supplies what the flags and variables leave open.
  std::optional<PlanLock> plan_lock;

  void Declare(Flags& flags);
  // Fills in the plan and who is in the job, and returns this process's index or rank. The plan
  // cannot be replaced from then on, for as long as this lives.
  absl::StatusOr<int> TakePlace(JobOptions& job);
};

}  // namespace blockmap::cli

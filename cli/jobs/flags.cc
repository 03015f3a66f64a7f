#include "cli/jobs/flags.h"

#include <cstdlib>

#include "base/status.h"
#include "base/text.h"
#include "cli/jobs/prometheus.h"
#include "launcher/manifests/restart_mark.h"
#include "runtime/checkpoint/continuation.h"
#include "runtime/job/options.h"
#include "runtime/kernels/cuda/cuda_gpu.h"

namespace blockmap::cli {
namespace {

constexpr int kMaxThreads = 1024;

// Both roles' options have these fields.
template <typename Options>
absl::StatusOr<Options> CommonOptions(const JobFlags& flags) {
  Options options;
  if (flags.seed) options.seed = *flags.seed;
  options.init = flags.init;
  options.log_every = *flags.log_every;
  ASSIGN_OR_RETURN(options.job, flags.Options());
  return options;
}

}  // namespace

absl::StatusOr<std::chrono::milliseconds> DurationFlag(const char* name, const std::string& text) {
  absl::StatusOr<std::chrono::milliseconds> duration = launcher::ParseDuration(text);
  if (!duration.ok()) return InContext(name, duration.status());
  return duration;
}

absl::StatusOr<std::optional<int64_t>> BytesFlag(const char* name, const std::string& text) {
  if (text.empty()) return std::nullopt;
  const absl::StatusOr<int64_t> bytes = ParseBytes(text);
  if (!bytes.ok()) return InContext(name, bytes.status());
  return *bytes;
}

void JobFlags::Declare(Flags& flags) {
  flags.Group("First values and the training log");
  flags.Number("--seed", seed, 0, "For the shuffle, and for initializers whose own seed is 0",
               Flags::kOptional);
  flags.Text("--init", init,
             "Safetensors, or a folder of Paddle's persistables, to replace initial values",
             Flags::kOptional);
  flags.Number("--log-every", log_every, 1, "Steps between lines of the training log",
               Flags::kOptional);
  DeclareTransport(flags);
  flags.Text("--credentials", credentials,
             "The file of `blockmap credentials`; else $BLOCKMAP_CREDENTIALS", Flags::kOptional);
  flags.Switch("--insecure", insecure, "No TLS and no credentials, on any address");
  flags.Text("--connect-timeout", connect_timeout, "How long the other processes may take to start",
             Flags::kOptional);
  flags.Text("--failure-timeout", failure_timeout,
             "A dead or stopped process ends the job within this time", Flags::kOptional);
  flags.Text("--step-timeout", step_timeout, "End a job that waits so long for a slow process",
             Flags::kOptional);
}

void JobFlags::DeclareTransport(Flags& flags) {
  flags.Group("Network");
  flags.Choice("--transport", transport, {"auto", "tcp"},
               "auto: shared memory within a host, and TCP between hosts");
  flags.Text("--trace", trace, "Write a timeline of the steps, for Perfetto", Flags::kOptional);
}

absl::StatusOr<JobOptions> JobFlags::Options() const {
  JobOptions job = {.transport = transport == "tcp" ? Transport::kTcp : Transport::kAuto,
                    .trace = trace,
                    .credentials = credentials,
                    .insecure = insecure};
  ASSIGN_OR_RETURN(job.connect_timeout, DurationFlag("--connect-timeout", connect_timeout));
  ASSIGN_OR_RETURN(job.failure_timeout, DurationFlag("--failure-timeout", failure_timeout));
  if (!step_timeout.empty()) {
    ASSIGN_OR_RETURN(job.step_timeout, DurationFlag("--step-timeout", step_timeout));
  }
  return job;
}

void PserverFlags::Declare(Flags& flags) {
  flags.Group("Pservers");
  flags.Number("--staleness", staleness, 0,
               "In async mode, how many steps a trainer may be ahead of the slowest",
               Flags::kOptional);
  DeclareDevice(flags);
  flags.Text("--write-profile", write_profile,
             "Record which rows of tables are touched, for `transpile --profile`",
             Flags::kOptional);
  DeclarePrometheus(flags, prometheus);
  flags.Group("Checkpoints");
  flags.Number("--checkpoint-every", checkpoint_every, 1,
               "Save after every so many steps, as well as at the end", Flags::kOptional);
  flags.Number("--keep", keep, 1, "How many of the newest checkpoints stay", Flags::kOptional);
  flags.Switch("--resume", resume, "Go on from the newest whole checkpoint, if there is one");
  flags.Text("--continue-from", continue_from,
             "Start new data from this checkpoint's weights, state and counters", Flags::kOptional);
  flags.Repeated("--rename", model_changes.renames,
                 "OLD=NEW: a variable or module of that checkpoint has another name now");
  flags.Repeated("--leave-out", model_changes.left_out,
                 "A variable or module of that checkpoint that is not to be kept");
}

void PserverFlags::DeclareDevice(Flags& flags) {
  flags.Group("Pservers");
  flags.Choice("--device", device, {"cpu", "cuda"}, "Where a pserver keeps and updates its blocks");
  flags.Number("--threads", threads, 1, "A pserver's threads for receiving, lookups and updates",
               Flags::kOptional);
}

absl::StatusOr<PserverOptions> PserverFlags::Options(const JobFlags& job) const {
  if (threads > kMaxThreads) return BadInput("--threads: give at most ", kMaxThreads);
  ASSIGN_OR_RETURN(PserverOptions options, CommonOptions<PserverOptions>(job));
  options.staleness = staleness;
  options.job.profile = write_profile;
  options.checkpoints = {.every = checkpoint_every,
                         .keep = *keep,
                         .resume = resume,
                         .continue_from = continue_from,
                         .model_changes = model_changes};
  if (continue_from.empty() && !model_changes.empty()) {
    return BadInput("--rename and --leave-out need --continue-from");
  }
  RETURN_IF_ERROR(checkpoint::CheckModelChanges(model_changes));
  options.prometheus = prometheus;
  if (!prometheus.empty()) RETURN_IF_ERROR(MetricsEndpoint(prometheus, 0).status());
  options.threads = static_cast<int>(threads.value_or(0));
  if (device == "cuda") {
    std::string why_not;
    options.gpu = kernels::OpenCudaGpu(why_not);
    if (options.gpu == nullptr) return BadInput("--device cuda: ", why_not);
  }
  return options;
}

void SavingFlags::Declare(Flags& flags) {
  DeclareFolder(flags);
  flags.Switch("--only-if-trained", only_if_trained, "Save at the end only if a step was taken");
  flags.Switch("--only-for-tables", only_for_tables,
               "Use that folder only if the plan has a table that no trainer holds");
  flags.Text("--resume-job", resume_job,
             "An id that stays the same at each restart. Resume only from that job's checkpoints",
             Flags::kOptional);
}

void SavingFlags::DeclareFolder(Flags& flags) {
  flags.Group("Checkpoints");
  flags.Text("--checkpoints", checkpoints, "The folder to save in, which all pservers must share",
             Flags::kOptional);
  flags.Text("--pserver-memory", memory,
             "Such as 16GiB. A save pauses training if a snapshot would not fit", Flags::kOptional);
}

absl::Status SavingFlags::AddTo(CheckpointOptions& options) const {
  if ((only_for_tables || only_if_trained || !resume_job.empty()) && checkpoints.empty()) {
    return BadInput(
        "--only-for-tables, --only-if-trained and --resume-job need --checkpoints FOLDER");
  }
  options.folder = checkpoints;
  options.only_for_tables = only_for_tables;
  options.only_if_trained = only_if_trained;
  ASSIGN_OR_RETURN(options.memory_bytes, BytesFlag("--pserver-memory", memory));
  if (!resume_job.empty() && !options.resume) {
    ASSIGN_OR_RETURN(options.resume, launcher::MarkCheckpointsAsOwn(checkpoints, resume_job));
  }
  return absl::OkStatus();
}

void TrainerFlags::Declare(Flags& flags, Flags::Need need_data) {
  flags.Group("Data");
  flags.Text("--data", data, "A safetensors file with a tensor for each input, samples on axis 0",
             need_data);
  flags.Number("--batch-size", batch_size, 1, "The samples of a step, over all trainers",
               Flags::kRequired);
  flags.Number("--steps", steps, 0, "Stop after so many steps", Flags::kOptional);
  flags.Number("--epochs", epochs, 1, "Stop after so many passes; 1 if there is no --steps",
               Flags::kOptional);
  flags.Switch("--shuffle", shuffle, "Take the samples in a new order each epoch");
  flags.Text("--eval-data", eval_data, "Samples to evaluate on after each epoch and at the end",
             Flags::kOptional);
  flags.Text("--learning-rate", learning_rate,
             "In place of the program's rate: RATE, or STEP:RATE,STEP:RATE,...", Flags::kOptional);
}

absl::StatusOr<TrainerOptions> TrainerFlags::Options(const JobFlags& job) const {
  ASSIGN_OR_RETURN(TrainerOptions options, CommonOptions<TrainerOptions>(job));
  options.data = data;
  options.eval_data = eval_data;
  options.batch_size = *batch_size;
  options.steps = steps;
  options.epochs = epochs;
  options.shuffle = shuffle;
  if (!learning_rate.empty()) {
    const absl::StatusOr<std::vector<RateChange>> changes = ParseRateChanges(learning_rate);
    if (!changes.ok()) return InContext("--learning-rate", changes.status());
    options.learning_rates = *changes;
  }
  return options;
}

void ProcessFlags::Declare(Flags& flags) {
  if (role == launcher::Role::kPserver) {
    flags.Text("PLAN", plan, "The plan's folder; else $BLOCKMAP_PLAN, else trainer 0 sends its own",
               Flags::kOptional);
    flags.Number("--index", membership.index, 0,
                 "Which pserver this is; else the one at POD_IP and PADDLE_PORT", Flags::kOptional);
  } else {
    flags.Text("PLAN", plan, "The plan's folder; else $BLOCKMAP_PLAN", Flags::kOptional);
    flags.Number("--rank", membership.index, 0, "Which trainer this is; else PADDLE_TRAINER_ID",
                 Flags::kOptional);
  }
  flags.Text("--pservers", membership.pservers,
             "HOST:PORT,...; else PADDLE_PSERVERS_IP_PORT_LIST, else the plan's", Flags::kOptional);
  flags.Number("--trainers", membership.trainers, 1,
               "The number of trainers; else PADDLE_TRAINERS_NUM, else the plan's",
               Flags::kOptional);
  flags.Text("--metrics", metrics, "Append the log's figures to this file as JSON Lines",
             Flags::kOptional);
}

absl::StatusOr<int> ProcessFlags::TakePlace(JobOptions& job) {
  job.plan = plan.empty()
                 ? absl::StrCat(absl::NullSafeStringView(std::getenv(launcher::kPlanVariable)))
                 : plan;
  if (job.plan.empty() && role == launcher::Role::kTrainer) {
    return BadInput("name the plan's folder, or give `blockmap launch` a --plan");
  }
  if (!job.plan.empty() && !joins) plan_lock.emplace(PlanLock::ForJob(job.plan));
  ASSIGN_OR_RETURN(const BlockMap map, job.plan.empty() ? BlockMap() : ReadJobMap(job));
  if (joins) {
    if (map.mode != Mode::kSync) {
      return BadInput("--join is for sync mode, and the plan has --mode async");
    }
    job.plan.clear();
  }
  ASSIGN_OR_RETURN(const launcher::Membership found,
                   launcher::FindMembership(role, membership, std::getenv, map));
  job.pservers = found.pservers;
  job.trainers = found.trainers;
  return found.index;
}

}  // namespace blockmap::cli

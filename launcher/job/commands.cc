#include "launcher/job/commands.h"

#include <optional>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "launcher/job/duration.h"

namespace blockmap::launcher {
namespace {

// Each flag is one word with its value, which may then start with a dash.
struct Words {
  void Add(const char* flag, const absl::AlphaNum& value) {
    if (value.size() > 0) words.push_back(absl::StrCat(flag, "=", value));
  }
  void AddIfSet(const char* flag, std::optional<int64_t> value) {
    if (value) Add(flag, *value);
  }

  std::vector<std::string> words;
};

Words JobWords(const std::filesystem::path& executable, const char* role, const JobOptions& job) {
  Words line = {{executable, role}};
  if (!job.plan.empty()) line.words.push_back("." / job.plan);  // It may start with a dash.
  line.Add("--pservers", absl::StrJoin(job.pservers, ","));
  line.AddIfSet("--trainers", job.trainers);
  line.Add("--transport", job.transport == Transport::kTcp ? "tcp" : "auto");
  line.Add("--connect-timeout", DurationText(job.connect_timeout));
  line.Add("--failure-timeout", DurationText(job.failure_timeout));
  if (job.step_timeout) line.Add("--step-timeout", DurationText(*job.step_timeout));
  line.Add("--trace", job.trace.string());
  line.Add("--credentials", job.credentials.string());
  if (job.insecure) line.words.emplace_back("--insecure");
  return line;
}

}  // namespace

std::vector<std::string> PserverArguments(const std::filesystem::path& executable,
                                          const PserverOptions& options) {
  JobOptions job = options.job;
  if (options.joins) job.plan.clear();
  Words line = JobWords(executable, "pserver", job);
  if (options.joins) line.words.emplace_back("--join");
  if (options.replaces_trainers) line.words.emplace_back("--replace-trainers");
  line.Add("--index", options.index);
  line.Add("--listen", options.listen);
  if (options.seed) line.Add("--seed", *options.seed);
  line.Add("--init", options.init.string());
  line.Add("--write-profile", options.job.profile.string());
  line.AddIfSet("--staleness", options.staleness);
  if (options.gpu != nullptr) line.Add("--device", "cuda");
  if (options.threads > 0) line.Add("--threads", options.threads);
  const CheckpointOptions& saving = options.checkpoints;
  line.Add("--checkpoints", saving.folder.string());
  if (saving.only_if_trained) line.words.emplace_back("--only-if-trained");
  if (saving.only_for_tables) line.words.emplace_back("--only-for-tables");
  line.AddIfSet("--checkpoint-every", saving.every);
  line.Add("--keep", saving.keep);
  if (saving.resume) line.words.emplace_back("--resume");
  line.Add("--continue-from", saving.continue_from.string());
  for (const std::string& rename : saving.model_changes.renames) line.Add("--rename", rename);
  for (const std::string& name : saving.model_changes.left_out) line.Add("--leave-out", name);
  line.Add("--prometheus", options.prometheus);
  line.AddIfSet("--pserver-memory", saving.memory_bytes);
  line.Add("--log-every", options.log_every);
  line.Add("--metrics", options.metrics.string());
  return line.words;
}

std::vector<std::string> TrainerArguments(const std::filesystem::path& executable,
                                          const TrainerOptions& options) {
  const auto format_change = [](std::string* text, const RateChange& change) {
    absl::StrAppendFormat(text, "%d:%.17g", change.step, change.rate);
  };
  Words line = JobWords(executable, "trainer", options.job);
  line.Add("--rank", options.rank);
  line.Add("--data", options.data.string());
  if (options.own_data) line.words.emplace_back("--own-data");
  line.Add("--eval-data", options.eval_data.string());
  line.Add("--batch-size", options.batch_size);
  line.AddIfSet("--steps", options.steps);
  line.AddIfSet("--epochs", options.epochs);
  if (options.shuffle) line.words.emplace_back("--shuffle");
  line.Add("--seed", options.seed);
  line.Add("--init", options.init.string());
  line.Add("--learning-rate", absl::StrJoin(options.learning_rates, ",", format_change));
  line.Add("--weights", options.weights.string());
  line.Add("--log-every", options.log_every);
  line.Add("--metrics", options.metrics.string());
  return line.words;
}

std::vector<std::string> BenchTrainerArguments(const std::filesystem::path& executable,
                                               const bench::Workload& workload,
                                               const JobOptions& job, int rank) {
  Words line = JobWords(executable, "bench-trainer", job);
  line.Add("--rank", rank);
  line.Add("--workload", workload.name);
  line.Add("--optimizer", workload.optimizer);
  line.Add("--scale", workload.scale);
  line.Add("--steps", workload.steps);
  if (workload.hashed) line.words.emplace_back("--hashed");
  return line.words;
}

}  // namespace blockmap::launcher

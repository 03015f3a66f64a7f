#include "runtime/trainer/training.h"

#include <chrono>
#include <new>

#include "base/log.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/outside_rate.h"
#include "runtime/checkpoint/initial_values.h"
#include "runtime/job/options.h"
#include "runtime/job/save_signals.h"
#include "runtime/trainer/evaluation.h"
#include "runtime/trainer/weights.h"

namespace blockmap {
namespace {

using Clock = std::chrono::steady_clock;

double SecondsSince(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

absl::Status CheckOptions(const TrainerOptions& options, int trainers) {
  if (options.data.empty() && !options.own_data) {
    return BadInput("there is nothing to train on; give --data");
  }
  const bool reads_batches = !options.data.empty() || !options.eval_data.empty();
  if (reads_batches && options.batch_size < 1) return BadInput("give a --batch-size of 1 or more");
  if (options.own_data && !options.data.empty() && options.batch_size < trainers) {
    return BadInput("--batch-size is the whole job's, and ", options.batch_size,
                    " is too few for each of ", trainers, " trainers to take its own data");
  }
  if (options.steps.value_or(0) < 0 || options.epochs.value_or(0) < 0) {
    return BadInput("--steps and --epochs cannot be negative");
  }
  if (options.weights.empty()) return absl::OkStatus();
  for (const std::filesystem::path& data : {options.data, options.eval_data}) {
    if (std::error_code absent; std::filesystem::equivalent(data, options.weights, absent)) {
      return BadInput("the weights would replace the data in ", Quote(data.string()),
                      "; give them another file");
    }
  }
  return CheckWeightsCanBeWritten(options.weights);
}

absl::Status CheckRateIsGiven(const TrainerOptions& options, const Program& step) {
  if (!options.learning_rates.empty() || options.steps == 0) return absl::OkStatus();
  for (const Op& op : step.top().ops) {
    const std::string rate = op.GetString(kOutsideRateAttribute);
    if (rate.empty()) continue;
    return BadInput("the learning rate ", Quote(rate),
                    " is set from outside the program, as by an ",
                    "LRScheduler, and would never leave its first value; give --learning-rate ",
                    "RATE, or STEP:RATE for each change, as in 0:0.1,100:0.01");
  }
  return absl::OkStatus();
}

absl::Status NoSamples(const std::filesystem::path& path) {
  return BadInput("the data in ", Quote(path.string()), " has no samples");
}

// The name of something that the trainer keeps, and that an op after the step's pull writes.
std::string FindLateWrite(const Program& step, const TrainerState& kept) {
  std::string found;
  bool has_pulled = false;
  for (const Op& op : step.top().ops) {
    has_pulled |= op.type == kPullOp;
    ForEachArg(op.outputs, [&](const std::string& name) {
      if (has_pulled && kept.tensors.contains(name)) found = name;
    });
  }
  return found;
}

// The program's rate moves nothing if only tables with rates of their own are updated.
double RateInUse(const Client& client) {
  double own_rate = 0;
  for (const Variable& variable : client.map().variables) {
    if (variable.frozen()) continue;
    if (!variable.own_rate) return client.learning_rate();
    if (own_rate == 0) own_rate = *variable.own_rate;
  }
  return own_rate;
}

}  // namespace

absl::StatusOr<Training> Training::Prepare(const TrainerOptions& options) {
  Training training;
  TrainerOptions& own = training.options_ = options;
  if (own.rank != 0) own.eval_data = own.weights = "";
  ASSIGN_OR_RETURN(training.programs_, ReadTrainerPrograms(own.job));
  ASSIGN_OR_RETURN(training.replica_, Replica::Bind(training.programs_, own.seed, own.rank));
  RETURN_IF_ERROR(CheckRank(training.programs_.map, own.rank));
  RETURN_IF_ERROR(CheckOptions(own, training.programs_.map.trainers));
  RETURN_IF_ERROR(CheckRateIsGiven(own, training.programs_.step));
  RETURN_IF_ERROR(training.OpenData());
  RETURN_IF_ERROR(training.OpenEvaluationData());
  if (!own.init.empty()) {
    ASSIGN_OR_RETURN(training.initial_values_, OpenInitialValues(own.init, training.programs_.map));
  }
  return training;
}

Terms Training::terms() const {
  return {DescribeStart(options_.seed, initial_values_),
          options_.own_data ? "--own-data"
                            : absl::StrCat("--batch-size ", options_.batch_size,
                                           options_.shuffle ? " --shuffle" : "", " on ",
                                           Counted(data_.samples(), "sample"))};
}

// Checkpoints store it, so its words must not change between releases.
std::string Training::Order() const {
  const std::string share =
      options_.own_data ? absl::StrCat(" --own-data --trainers ", programs_.map.trainers) : "";
  return absl::StrCat("--batch-size ", options_.batch_size, options_.shuffle ? " --shuffle" : "",
                      " --seed ", options_.seed, share, " on ", data_.samples(),
                      " samples with the hash ", SampledHash(data_.file()));
}

absl::Status Training::FindPosition(const Client& client) {
  ASSIGN_OR_RETURN(position_, ReadPosition(client.restored_state().notes, Order()));
  // With another trainer count, the steps were counted by another rank.
  if (position_.trainers != 0 && position_.trainers != client.trainers())
    position_.steps = client.steps();
  // An async trainer that comes back has taken steps since it last gave its position.
  const bool is_sync = programs_.map.mode == Mode::kSync;
  for (; position_.steps < client.steps() && position_.batches < steps(); ++position_.batches) {
    if (is_sync || batches_->RowCount(position_.batches) > 0) ++position_.steps;
  }
  if (position_.batches > 0) {
    Log(absl::StrCat("trainer ", options_.rank),
        absl::StrCat(
            position_.batches < steps() ? "going on after step " : "no step is left after step ",
            position_.batches));
  }
  return absl::OkStatus();
}

TrainerState Training::StateAt(Position position, const Client& client) const {
  position.steps = client.steps();
  position.trainers = client.trainers();
  TrainerState state = replica_->State();
  state.position = position.batches;
  state.notes = PositionNotes(position);
  return state;
}

absl::Status Training::GiveState(Client& client) {
  return client.GiveState(StateAt(position_, client));
}

// A step can be applied as soon as it is sent, so the state that follows it must be sent first.
absl::Status Training::MakeReplaceable(InnerClient& client) {
  if (const std::string late = FindLateWrite(programs_.step, replica_->State()); !late.empty()) {
    client.NoteIrreplaceable(absl::StrCat("the program writes ", Quote(late), " after the update"));
    return absl::OkStatus();
  }
  replica_->set_before_pull([this, &client] {
    Position next = position_;
    ++next.batches;
    return client.GiveResumePoint(StateAt(std::move(next), client));
  });
  return client.GiveResumePoint(StateAt(position_, client));
}

absl::Status Training::OpenData() {
  if (!options_.data.empty()) {
    ASSIGN_OR_RETURN(data_, Feed::Open(options_.data, FindInputs(programs_.map, programs_.step)));
  }
  if (data_.samples() == 0 && !options_.own_data && options_.steps != 0) {
    return NoSamples(options_.data);
  }
  batches_ = std::make_unique<Batches>(options_, programs_.map.trainers, data_.samples());
  return data_.CheckRanges(batches_->samples_used());
}

absl::Status Training::OpenEvaluationData() {
  if (options_.eval_data.empty()) return absl::OkStatus();
  if (programs_.evaluation.top().ops.empty()) {
    return BadInput("the program has no loss to evaluate; leave out --eval-data");
  }
  ASSIGN_OR_RETURN(evaluation_data_,
                   Feed::Open(options_.eval_data, FindInputs(programs_.map, programs_.evaluation)));
  if (evaluation_data_.samples() == 0) return NoSamples(options_.eval_data);
  return evaluation_data_.CheckRanges(evaluation_data_.samples());
}

absl::Status Training::EvaluateAfter(int64_t steps_done, TrainerLog& log) {
  if (evaluation_data_.samples() == 0) return absl::OkStatus();
  const absl::StatusOr<std::vector<Metric>> metrics =
      Evaluate(programs_.evaluation, *replica_, evaluation_data_, options_.batch_size);
  if (metrics.ok()) log.RecordEvaluation(steps_done, evaluation_data_.samples(), *metrics);
  return InContext(absl::StrCat("evaluation after step ", steps_done), metrics.status());
}

absl::Status Training::TakeSteps(Client& client, TrainerLog& log) {
  std::vector<int64_t> rows;
  std::vector<int64_t> next_rows;
  auto change = options_.learning_rates.begin();
  for (int64_t step = position_.batches; step < steps(); ++step) {
    const Clock::time_point start = Clock::now();
    batches_->Rows(step, rows);
    data_.Load(rows, replica_->scope());
    const bool with_prefetch = !programs_.prefetch.top().ops.empty() && step + 1 < steps() &&
                               batches_->RowCount(step + 1) > 0;
    if (with_prefetch) {
      batches_->Rows(step + 1, next_rows);
      data_.LoadKnown(next_rows, replica_->next_inputs());
    }
    const double reader_seconds = SecondsSince(start);
    for (; change != options_.learning_rates.end() && change->step <= step; ++change) {
      RETURN_IF_ERROR(client.SetLearningRate(change->rate));
    }
    const int64_t samples = std::ssize(rows);
    if (absl::Status status = replica_->Step(step + 1, samples, with_prefetch); !status.ok()) {
      // The job's own failures say when they happened.
      const bool is_ours = absl::IsInvalidArgument(status) || absl::IsResourceExhausted(status);
      return is_ours ? InContext(absl::StrCat("step ", step + 1), status) : status;
    }
    log.Record({.step = step + 1,
                .learning_rate = RateInUse(client),
                .loss = replica_->LossPerSample(samples),
                .batch_seconds = SecondsSince(start),
                .reader_seconds = reader_seconds,
                .samples = samples,
                .traffic = client.traffic()});
    position_.batches = step + 1;
    if (client.wants_state()) RETURN_IF_ERROR(GiveState(client));
    if (batches_->EndsEpoch(step) && step + 1 < steps()) {
      RETURN_IF_ERROR(EvaluateAfter(step + 1, log));
    }
  }
  return absl::OkStatus();
}

absl::Status Training::RunToEnd(InnerClient& client, TrainerLog& log) {
  if (options_.watches_signals && client.wants_state()) WatchSaveSignals();
  RETURN_IF_ERROR(FindPosition(client));
  RETURN_IF_ERROR(replica_->Start(client, initial_values_ ? &*initial_values_ : nullptr));
  RETURN_IF_ERROR(GiveState(client));
  if (client.flags().replaces_trainers) RETURN_IF_ERROR(MakeReplaceable(client));
  const absl::Status stepped = TakeSteps(client, log);
  log.Flush();
  RETURN_IF_ERROR(stepped);
  RETURN_IF_ERROR(GiveState(client));
  if (!options_.weights.empty() || evaluation_data_.samples() > 0) {
    RETURN_IF_ERROR(client.Finish(/*await_others=*/true));
    RETURN_IF_ERROR(client.Wait());
  }
  // First, so that an evaluation that fails loses no training.
  if (!options_.weights.empty()) {
    RETURN_IF_ERROR(WriteWeights(options_.weights, client, replica_->scope()));
  }
  RETURN_IF_ERROR(EvaluateAfter(steps(), log));
  return client.Close();
}

absl::Status Training::Run(InnerClient& client, TrainerLog& log) {
  absl::Status status;
  try {
    status = RunToEnd(client, log);
  } catch (const std::bad_alloc&) {
    status = absl::ResourceExhaustedError("out of memory; try a smaller --batch-size");
  }
  if (!status.ok()) client.Abort(std::string(status.message()));
  return status;
}

absl::Status CheckTrainerCanRun(const TrainerOptions& options) {
  return Training::Prepare(options).status();
}

absl::Status CheckTrainerCanResume(const TrainerOptions& options, const std::string& notes) {
  ASSIGN_OR_RETURN(const Training training, Training::Prepare(options));
  return ReadPosition(notes, training.Order()).status();
}

}  // namespace blockmap

#include "tests/support/scripted_job.h"

#include <gtest/gtest.h>

#include <numeric>

#include "base/status.h"
#include "glog/logging.h"

namespace blockmap::test {
namespace {

using Health = Simulation::Process::Health;

template <typename T>
std::vector<double> ValuesAs(wire::Bytes bytes) {
  const std::span<const T> items = wire::ItemsOf<T>(bytes);
  return {items.begin(), items.end()};
}

std::vector<double> ValuesOf(wire::Bytes bytes, const std::string& dtype) {
  if (dtype == "int64") return ValuesAs<int64_t>(bytes);
  return dtype == "float64" ? ValuesAs<double>(bytes) : ValuesAs<float>(bytes);
}

template <typename T>
void WriteAs(const std::vector<double>& values, std::span<std::byte> bytes) {
  T* const items = reinterpret_cast<T*>(bytes.data());
  const size_t count = bytes.size() / sizeof(T);
  if (values.size() <= 1) {
    std::fill_n(items, count, static_cast<T>(values.empty() ? 0 : values[0]));
  } else {
    ASSERT_EQ(values.size(), count);
    std::ranges::copy(values, items);
  }
}

auto WriterOf(const Variable& variable) {
  return variable.dtype == "float64" ? WriteAs<double> : WriteAs<float>;
}

}  // namespace

ScriptedJob::ScriptedJob(const Plan& plan, std::vector<Script> scripts,
                         const SimulationOptions& options)
    : simulation_(plan, options) {
  CHECK_EQ(std::ssize(scripts), plan.map.trainers);
  for (int rank = 0; rank < plan.map.trainers; ++rank) {
    trainers_.push_back({std::move(scripts[rank])});
    AddScript(rank);
  }
}

void ScriptedJob::Restart(int rank) {
  simulation_.AddTrainer(rank);
  trainers_[rank].calls.clear();
  trainers_[rank].wakes.reset();
  trainers_[rank].is_new = true;
  AddScript(rank);
}

void ScriptedJob::AddScript(int rank) {
  const auto add = [this, rank] {
    Trainer& trainer = trainers_[rank];
    trainer.transcript.restored_notes =
        simulation_.client(rank).checkpoints().restored_state().notes;
    trainer.steps_done = simulation_.client(rank).steps().step();
    if (simulation_.client(rank).facts().flags.replaces_trainers) {
      // It may have taken steps without samples too.
      const std::string& notes = trainer.transcript.restored_notes;
      if (!notes.empty()) trainer.steps_done = std::stoi(notes.substr(notes.find(' ')));
    }
    AddLook(rank);
    for (size_t step = trainer.steps_done; step < trainer.script.steps.size(); ++step) {
      AddStep(rank, trainer.script.steps[step]);
    }
    AddEnding(rank);
    return absl::OkStatus();
  };
  trainers_[rank].calls.push_back({add, true});
}

absl::Status ScriptedJob::GiveState(int rank) {
  client::TrainerNode& client = simulation_.client(rank);
  ASSIGN_OR_RETURN(auto packed,
                   client.checkpoints().Pack({absl::StrCat("after ", trainers_[rank].steps_done)}));
  return client.checkpoints().GiveState(std::move(packed));
}

absl::Status ScriptedJob::GiveResumePoint(int rank) {
  client::TrainerNode& client = simulation_.client(rank);
  if (!client.facts().flags.replaces_trainers || client.steps().is_previewing()) {
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(auto packed, client.checkpoints().PackOwn(
                                    {absl::StrCat("after ", trainers_[rank].steps_done)}));
  client.GiveResumePoint(std::move(packed));
  return absl::OkStatus();
}

absl::Status ScriptedJob::AnswerCheckpoint(int rank) {
  const Trainer& trainer = trainers_[rank];
  if (!simulation_.client(rank).checkpoints().wants_state()) return absl::OkStatus();
  const bool postpones = trainer.steps_done < trainer.script.steps.size() &&
                         trainer.script.steps[trainer.steps_done].postpones;
  return postpones ? simulation_.client(rank).checkpoints().Postpone() : GiveState(rank);
}

absl::Status ScriptedJob::AllReduce(int rank) {
  Trainer& trainer = trainers_[rank];
  client::TrainerNode& client = simulation_.client(rank);
  const auto go_on = [this, rank, &trainer, &client] {
    if (client.reductions().is_complete()) {
      trainer.transcript.sums.push_back(trainer.sums);
      return absl::OkStatus();
    }
    trainer.calls.push_front({[this, rank] { return AllReduce(rank); }, true});
    RETURN_IF_ERROR(AnswerCheckpoint(rank));
    RETURN_IF_ERROR(client.BeginStep(0));
    return client.Pull();
  };
  trainer.calls.push_front({go_on, true});
  trainer.sums = {1, static_cast<double>(rank)};
  return client.reductions().AllReduce("a test", Reduction::kSum, trainer.sums);
}

absl::Status ScriptedJob::AskForRows(int rank, bool is_ahead) {
  client::Lookups& lookups = simulation_.client(rank).lookups();
  for (int index = 0; index < std::ssize(simulation_.map().variables); ++index) {
    const Variable& table = simulation_.map_of(rank).variables[index];
    if (!table.pull_rows) continue;
    std::vector<int64_t> ids(table.shape[0]);
    std::iota(ids.begin(), ids.end(), 0);
    std::vector<std::byte>& rows = trainers_[rank].fetched[table.name];
    rows.resize(table.elements() * table.element_bytes());
    if (const client::RowBatch* ahead = lookups.prefetched(index).get()) {
      ahead->Scatter(ahead->ids().slots(), rows.data());
      continue;
    }
    const std::shared_ptr<client::RowBatch> batch = lookups.SpareBatch(index);
    const client::IdList list = ids;
    RETURN_IF_ERROR(batch->Sort(table, {&list, 1}));
    RETURN_IF_ERROR(is_ahead ? lookups.Prefetch(index, batch)
                             : lookups.Pull(index, batch, rows.data()));
  }
  return absl::OkStatus();
}

void ScriptedJob::AddRowRequests(int rank) {
  const auto ask = [this, rank] { return AskForRows(rank, /*is_ahead=*/false); };
  trainers_[rank].calls.push_back({ask, true});
  trainers_[rank].calls.push_back({absl::OkStatus, true});
}

void ScriptedJob::AddLook(int rank) {
  AddRowRequests(rank);
  const auto look = [this, rank] {
    Trainer& trainer = trainers_[rank];
    Weights& seen = trainer.transcript.seen.emplace_back();
    for (int index = 0; index < std::ssize(simulation_.map().variables); ++index) {
      const Variable& each = simulation_.map().variables[index];
      seen[each.name] = ValuesOf(
          each.pull_rows ? trainer.fetched[each.name] : simulation_.buffers(rank).Parameter(index),
          each.dtype);
    }
    // A process that replaces one that had finished sees what the others have done since.
    if (!std::exchange(trainer.is_new, false) || trainer.steps_done < trainer.script.steps.size()) {
      trainer.transcript.seen_after.emplace(simulation_.client(rank).steps().step(), seen);
    }
    std::string notes;
    for (const TensorFile& due : simulation_.client(rank).broadcasts().TakeDue()) {
      notes += due.notes();
    }
    if (!notes.empty())
      trainer.transcript.broadcasts[simulation_.client(rank).steps().step()] = notes;
    if (trainer.transcript.seen.size() > 1) {
      trainer.transcript.rates.push_back(simulation_.client(rank).parameters().learning_rate());
    }
    return AnswerCheckpoint(rank);
  };
  trainers_[rank].calls.push_back({look, true});
}

absl::Status ScriptedJob::Push(int rank, int variable, const ScriptedStep& step) {
  const Variable& pushed = simulation_.map_of(rank).variables[variable];
  const auto found = step.gradients.find(pushed.name);
  const ScriptedGradient gradient =
      found == step.gradients.end() ? ScriptedGradient{} : found->second;
  const auto write = WriterOf(pushed);
  client::Gradients& gradients = simulation_.client(rank).gradients();
  if (gradient.is_skipped) return gradients.Skip(variable);
  if (gradient.is_assigned) RETURN_IF_ERROR(gradients.Assign(variable));
  if (!pushed.push_rows) {
    write(gradient.values, simulation_.buffers(rank).Gradient(variable));
    return gradients.Push(variable, gradients.IsAsOffered(variable));
  }
  std::vector<std::byte> rows(gradient.ids.size() * pushed.row_elements() * pushed.element_bytes());
  write(gradient.values, rows);
  client::RowBatch batch;
  const client::IdList ids = gradient.ids;
  RETURN_IF_ERROR(batch.Sort(pushed, {&ids, 1}, gradient.is_assigned));
  // As if there were too many for the shared memory.
  batch.KeepValuesIn(simulation_.dice().OneIn(4) ? std::span<std::byte>()
                                                 : gradients.RoomForRows(variable));
  batch.Merge(rows.data());
  return gradients.PushRows(variable, batch);
}

absl::Status ScriptedJob::ReadRest(int rank, Range left, std::span<std::byte> values) {
  if (left.bytes == 0) return absl::OkStatus();
  const std::span<std::byte> rest = values.last(left.bytes);
  simulation_.client(rank).Ask({StoreOf(rank).ReadSome(left)});
  const auto go_on = [this, rank, left, values, rest] {
    const wire::SharedBuffer piece = simulation_.client(rank).store().TakeReply().bytes;
    std::ranges::copy(wire::BytesOf(piece), rest.begin());
    return ReadRest(rank, left, values);
  };
  trainers_[rank].calls.push_front({go_on, true});
  return absl::OkStatus();
}

absl::Status ScriptedJob::WriteRest(int rank, Range left, wire::Bytes values) {
  if (left.bytes == 0) return absl::OkStatus();
  simulation_.client(rank).Ask({StoreOf(rank).WriteSome(left, values)});
  trainers_[rank].calls.push_front(
      {[this, rank, left, values] { return WriteRest(rank, left, values); }, true});
  return absl::OkStatus();
}

void ScriptedJob::AddWrites(int rank, const ScriptedStep& step) {
  std::deque<Call>& calls = trainers_[rank].calls;
  client::TrainerNode& client = simulation_.client(rank);
  calls.push_back({[this, rank] { return AllReduce(rank); }});
  if (simulation_.dice().OneIn(2))
    calls.push_back({[this, rank] { return AnswerCheckpoint(rank); }});
  for (const Variable& each : simulation_.map().variables) {
    if (rank != 0 || !step.writes.contains(each.name)) continue;
    const auto write = [this, rank, &each, &step]() -> absl::Status {
      std::vector<std::byte>& bytes = trainers_[rank].fetched[each.name];
      bytes.resize(each.elements() * each.element_bytes());
      WriterOf(each)({step.writes.at(each.name)}, bytes);
      ASSIGN_OR_RETURN(const auto range, StoreOf(rank).FindRange(each.name, 0, std::ssize(bytes)));
      return WriteRest(rank, range, bytes);
    };
    calls.push_back({[&] { return client.AskToWrite(); }, true});
    calls.push_back({write, true});
  }
  calls.push_back({[this, rank] { return AllReduce(rank); }, true});
  calls.push_back({[&] { return client.Refresh(); }});
  calls.push_back({absl::OkStatus, true});
}

void ScriptedJob::AddOffers(int rank, const ScriptedStep& step) {
  client::TrainerNode& client = simulation_.client(rank);
  for (int index = 0; index < std::ssize(simulation_.map().variables); ++index) {
    const Variable& each = simulation_.map().variables[index];
    if (!step.gradients.contains(each.name)) continue;
    bool is_first = true;
    for (const double value : step.gradients.at(each.name).earlier_values) {
      const bool offers = std::exchange(is_first, false) || simulation_.dice().OneIn(4);
      const auto fill = [this, rank, index, value, offers, &each, &client]() -> absl::Status {
        WriterOf(each)({value}, simulation_.buffers(rank).Gradient(index));
        if (!offers) return absl::OkStatus();
        ASSIGN_OR_RETURN(const bool is_wanted, client.gradients().WantsOffer(index));
        if (!is_wanted) return absl::OkStatus();
        ASSIGN_OR_RETURN(const bool is_due, client.gradients().CopyForOffer(index));
        if (is_due) client.gradients().Offer(index);
        return absl::OkStatus();
      };
      trainers_[rank].calls.push_back({fill});
      // As a lookup does, this sends what has been held back.
      if (simulation_.dice().OneIn(2)) AddRowRequests(rank);
    }
  }
}

void ScriptedJob::AddPushes(int rank, const ScriptedStep& step) {
  std::deque<Call>& calls = trainers_[rank].calls;
  const int count = step.samples == 0 ? 0 : static_cast<int>(simulation_.map().variables.size());
  const int64_t first = simulation_.dice().Below(count + 1);
  for (int i = 0; i < count; ++i) {
    const int variable = static_cast<int>((first + i) % count);
    calls.push_back({[this, rank, variable, &step] { return Push(rank, variable, step); }});
  }
  calls.push_back({[this, rank] {
    RETURN_IF_ERROR(GiveResumePoint(rank));
    return simulation_.client(rank).Pull();
  }});
}

void ScriptedJob::AddPreview(int rank, const ScriptedStep& step, bool is_final) {
  Trainer& trainer = trainers_[rank];
  client::TrainerNode& client = simulation_.client(rank);
  trainer.calls.push_back({[&, is_final] {
    return client.BeginPreview({step.samples, is_final, step.collectives});
  }});
  AddPushes(rank, step);
  const auto look = [this, rank, &trainer, &client] {
    const client::Preview preview = client.previews().Take();
    Weights& seen = trainer.transcript.previews[trainer.steps_done].emplace_back();
    for (const int index : preview.dense) {
      const Variable& each = simulation_.map().variables[index];
      seen[each.name] = ValuesOf(simulation_.buffers(rank).Combined(index), each.dtype);
    }
    for (const client::Preview::Rows& rows : preview.by_rows) {
      const Variable& table = simulation_.map().variables[rows.variable];
      const std::vector<double> values = ValuesOf(rows.values, table.dtype);
      const int64_t width = table.row_elements();
      seen[table.name].resize(table.elements());
      for (int64_t row = 0; row < std::ssize(rows.ids); ++row) {
        std::copy_n(&values[row * width], width, &seen[table.name][rows.ids[row] * width]);
      }
    }
    return absl::OkStatus();
  };
  trainer.calls.push_back({look, true});
}

void ScriptedJob::AddStep(int rank, const ScriptedStep& step) {
  std::deque<Call>& calls = trainers_[rank].calls;
  client::TrainerNode& client = simulation_.client(rank);
  for (int i = 0; i < step.all_reduces; ++i) {
    if (step.saves && rank == 0 && i == 1) {
      calls.push_back({[&] { return client.checkpoints().AskForSave(false); }});
    }
    calls.push_back({[this, rank] { return AllReduce(rank); }});
  }
  if (step.saves) calls.push_back({[this, rank] { return GiveState(rank); }});
  if (!step.writes.empty()) AddWrites(rank, step);
  AddOffers(rank, step);
  if (step.sums_samples && step.samples > 0) {
    const auto sum = [this, rank, &client, &step] {
      double& samples = trainers_[rank].transcript.summed_samples[trainers_[rank].steps_done];
      samples = static_cast<double>(step.samples);
      return client.reductions().SumOverStep({&samples, 1});
    };
    calls.push_back({sum});
    calls.push_back({[] { return absl::OkStatus(); }, true});
  }
  for (int i = 0; i < step.previews; ++i) AddPreview(rank, step, false);
  if (step.has_final_preview) AddPreview(rank, step, true);
  const auto begin = [this, rank, &client, &step] {
    if (step.broadcasts) {
      ASSIGN_OR_RETURN(const auto packed,
                       client.broadcasts().Pack({absl::StrCat(client.steps().step() + 1)}));
      RETURN_IF_ERROR(client.broadcasts().Send(packed, client::BroadcastTime::kNextStep));
    }
    RETURN_IF_ERROR(AnswerCheckpoint(rank));
    ++trainers_[rank].steps_done;
    if (step.rate) RETURN_IF_ERROR(client.steps().SetLearningRate(*step.rate));
    return client.BeginStep(step.samples);
  };
  calls.push_back({begin, false, step.pause});
  AddPushes(rank, step);
  // In any step, since it must change nothing that a trainer sees.
  calls.push_back({[this, rank] {
    return simulation_.dice().OneIn(2) ? AskForRows(rank, /*is_ahead=*/true) : absl::OkStatus();
  }});
  AddLook(rank);
}

void ScriptedJob::AddEnding(int rank) {
  Trainer& trainer = trainers_[rank];
  client::TrainerNode& client = simulation_.client(rank);
  trainer.calls.push_back({[this, rank] { return GiveState(rank); }});
  if (trainer.script.awaits_others || simulation_.dice().OneIn(2)) {
    trainer.calls.push_back({[&] { return client.steps().Finish(trainer.script.awaits_others); }});
  }
  for (const Persistable& each : simulation_.map().persistables) {
    const bool is_held = each.kind <= PersistableClass::kState || each.pserver >= 0;
    if (!trainer.script.awaits_others || !is_held) continue;
    std::vector<std::byte>& bytes = trainer.fetched[each.name];
    bytes.resize(*ElementCount(each.shape) * DataTypeBytes(*DataTypeNamed(each.dtype)));
    const auto keep = [&] {
      trainer.transcript.last[each.name] = ValuesOf(bytes, each.dtype);
      return absl::OkStatus();
    };
    const auto read = [this, rank, &each, &bytes]() -> absl::Status {
      ASSIGN_OR_RETURN(const auto range, StoreOf(rank).FindRange(each.name, 0, std::ssize(bytes)));
      return ReadRest(rank, range, bytes);
    };
    trainer.calls.push_back({read, true});
    trainer.calls.push_back({keep, true});
  }
  trainer.calls.push_back({[&] { return client.PrepareToLeave(); }, true});
  trainer.calls.push_back({[&] { return client.Leave(); }, true});
}

bool ScriptedJob::TryCall(int rank) {
  Trainer& trainer = trainers_[rank];
  Simulation::Process& process = simulation_.trainer_process(rank);
  client::TrainerNode& client = simulation_.client(rank);
  if (process.health != Health::kRunning || client.node().outcome() || trainer.calls.empty())
    return false;
  if (trainer.calls.front().waits_first && client.has_new_layout()) {
    client.TakeNewLayout();
    simulation_.AfterCall(process);
    return true;
  }
  if (trainer.calls.front().waits_first && client.is_waiting()) return false;
  if (!trainer.wakes) trainer.wakes = simulation_.now() + trainer.calls.front().pause;
  if (simulation_.now() < *trainer.wakes) return false;
  const Call call = std::move(trainer.calls.front());
  if (call.waits_first) CHECK(client.Deliver().ok());
  trainer.calls.pop_front();
  if (const absl::Status status = call.run(); !status.ok()) {
    client.Abort(std::string(status.message()));
  }
  trainer.wakes.reset();
  simulation_.AfterCall(process);
  return true;
}

bool ScriptedJob::Step() {
  if (simulation_.IsOver()) return false;
  Dice& dice = simulation_.dice();
  const int count = static_cast<int>(trainers_.size());
  if (dice.OneIn(3) && TryCall(static_cast<int>(dice.Below(count)))) return true;
  // Time may overtake what is under way by one tick. More would be a slower link than timeouts
  // allow.
  const bool overtakes = !is_overtaken_ && dice.OneIn(100);
  if (!overtakes) {
    if (simulation_.Step()) return true;
    for (int rank = 0; rank < count; ++rank) {
      if (TryCall(rank)) return true;
    }
  }
  is_overtaken_ = overtakes;
  simulation_.Tick();
  return true;
}

void ScriptedJob::Run(connection::Duration deadline) {
  deadline += simulation_.now();
  while (Step()) ASSERT_LE(simulation_.now(), deadline) << "the job hangs\n" << Failures();
}

std::string ScriptedJob::Failures() {
  std::string lines;
  for (const Simulation::Process& process : simulation_.processes()) {
    const std::optional<absl::Status>& outcome = process.node->outcome();
    if (!outcome || outcome->ok()) continue;
    absl::StrAppend(&lines, process.name, ": ", outcome->message(), "\n");
  }
  return lines;
}

Transcript RunScripts(const Plan& plan, std::vector<Script> scripts,
                      const SimulationOptions& options) {
  ScriptedJob job(plan, std::move(scripts), options);
  job.Run();
  EXPECT_EQ(job.Failures(), "");
  return job.transcript(0);
}

}  // namespace blockmap::test

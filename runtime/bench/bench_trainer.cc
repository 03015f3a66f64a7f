#include "runtime/bench/bench_trainer.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "base/status.h"
#include "base/text.h"

namespace blockmap::bench {
namespace {

using Clock = std::chrono::steady_clock;

// Ranks differ, so that one's gradient in place of another's would show.
float GradientOf(int rank) { return static_cast<float>(1 + rank % 4); }

absl::Status PushDense(Client& client, float gradient) {
  for (int variable = 0; variable < std::ssize(client.map().variables); ++variable) {
    const std::span<std::byte> bytes = client.Gradient(variable);
    std::fill_n(reinterpret_cast<float*>(bytes.data()), bytes.size() / sizeof(float), gradient);
    RETURN_IF_ERROR(client.Push(variable));
  }
  return absl::OkStatus();
}

absl::Status CheckValues(const std::string& name, std::span<const float> values, int64_t first,
                         float expected, float tolerance) {
  const auto is_wrong = [&](float value) { return !(std::abs(value - expected) <= tolerance); };
  const auto wrong = std::ranges::find_if(values, is_wrong);
  if (wrong == values.end()) return absl::OkStatus();
  return absl::InternalError(absl::StrCat("element ", first + (wrong - values.begin()), " of ",
                                          Quote(name), " is ", *wrong, ", not ", expected));
}

absl::Status CheckDense(const Workload& workload, const Client& client) {
  float gradient = 0;
  for (int rank = 0; rank < client.trainers(); ++rank) gradient += GradientOf(rank);
  // With a constant gradient each of Adam's steps is the rate, but for rounding.
  const bool is_adam = workload.optimizer == "adam";
  float expected = 0;
  for (int64_t step = 0; step < workload.all_steps(); ++step) {
    expected -= kLearningRate * (is_adam ? 1 : gradient);
  }
  for (int variable = 0; const Variable& weight : client.map().variables) {
    const auto* values = reinterpret_cast<const float*>(client.Parameter(variable++).data());
    RETURN_IF_ERROR(CheckValues(weight.name, std::span(values, weight.elements()), 0, expected,
                                is_adam ? -expected / 1000 : 0));
  }
  return absl::OkStatus();
}

absl::Status ReadRows(Client& client, int64_t first_id, std::span<float> values) {
  const std::span<std::byte> bytes = std::as_writable_bytes(values);
  if (!client.map().variables[0].hashing)
    return client.Read("table", first_id * kTableWidth, bytes);
  std::vector<int64_t> keys(values.size() / kTableWidth);
  for (int64_t& key : keys) key = KeyOfId(first_id++);
  RETURN_IF_ERROR(client.PullRows(0, keys, bytes));
  return client.Wait();
}

int64_t FirstNewId(const Client& client, int64_t step, int rank) {
  return (step * client.trainers() + rank) * kIdsInAStep;
}

// Each key has had one gradient, and Adagrad's first step is the rate, but for its epsilon.
absl::Status CheckNewKeys(const Workload& workload, Client& client) {
  std::vector<float> values(kIdsInAStep * kTableWidth);
  for (int64_t step = 0; step < workload.all_steps(); ++step) {
    for (int rank = 0; rank < client.trainers(); ++rank) {
      const int64_t first = FirstNewId(client, step, rank);
      RETURN_IF_ERROR(ReadRows(client, first, values));
      const float expected = -kLearningRate * (workload.optimizer == "sgd" ? GradientOf(rank) : 1);
      RETURN_IF_ERROR(
          CheckValues("table", values, first * kTableWidth, expected, -expected / 1000));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckTable(const Workload& workload, const IdSource& source, Client& client) {
  std::vector<std::vector<int64_t>> ids(client.trainers());
  for (int rank = 0; rank < client.trainers(); ++rank) ids[rank] = source.IdsOf(rank);
  std::vector<float> expected(workload.table_rows());
  std::vector<float> gradient(workload.table_rows());
  for (int64_t step = 0; step < workload.all_steps(); ++step) {
    const auto for_each_id = [&](const auto& visit) {
      for (int rank = 0; rank < client.trainers(); ++rank) {
        for (int64_t i = 0; i < kIdsInAStep; ++i) visit(rank, ids[rank][step * kIdsInAStep + i]);
      }
    };
    for_each_id([&](int rank, int64_t id) { gradient[id] += GradientOf(rank); });
    for_each_id(
        [&](int, int64_t id) { expected[id] -= kLearningRate * std::exchange(gradient[id], 0); });
  }
  constexpr int64_t kRowsAtATime = 50'000;
  std::vector<float> values(kRowsAtATime * kTableWidth);
  for (int64_t row = 0; row < workload.table_rows(); ++row) {
    if (row % kRowsAtATime == 0) RETURN_IF_ERROR(ReadRows(client, row, values));
    RETURN_IF_ERROR(CheckValues(
        "table", std::span(values).subspan(row % kRowsAtATime * kTableWidth, kTableWidth),
        row * kTableWidth, expected[row], 0));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Timings> RunBenchTrainer(const Workload& workload, const JobOptions& job, int rank) {
  std::optional<IdSource> source;
  std::vector<int64_t> all_ids;
  if (workload.name == "sparse") all_ids = source.emplace(workload).IdsOf(rank);
  std::vector<int64_t> ids(workload.is_sparse() ? kIdsInAStep : 0);
  std::vector<float> rows(kIdsInAStep * kTableWidth);
  const std::vector<float> row_gradients(rows.size(), GradientOf(rank));
  ASSIGN_OR_RETURN(const std::unique_ptr<Client> client, Client::Connect(job, rank));

  Timings timings;
  const Traffic before = client->traffic();
  for (int64_t step = 0; step < workload.all_steps(); ++step) {
    for (int64_t i = 0; i < std::ssize(ids); ++i) {
      const int64_t id =
          source ? all_ids[step * kIdsInAStep + i] : FirstNewId(*client, step, rank) + i;
      ids[i] = workload.is_hashed() ? KeyOfId(id) : id;
    }
    const Clock::time_point start = Clock::now();
    RETURN_IF_ERROR(client->BeginStep(1));
    if (workload.is_sparse()) {
      RETURN_IF_ERROR(client->PullRows(0, ids, std::as_writable_bytes(std::span(rows))));
      RETURN_IF_ERROR(client->Wait());
      RETURN_IF_ERROR(client->PushRows(0, ids, std::as_bytes(std::span(row_gradients))));
    } else {
      RETURN_IF_ERROR(PushDense(*client, GradientOf(rank)));
    }
    RETURN_IF_ERROR(client->Pull());
    RETURN_IF_ERROR(client->Wait());
    const std::chrono::duration<double, std::milli> elapsed = Clock::now() - start;
    if (step >= kWarmUpSteps) timings.step_milliseconds.push_back(elapsed.count());
  }
  const Traffic after = client->traffic();
  timings.bytes_in_a_step =
      (after.sent_bytes + after.received_bytes - before.sent_bytes - before.received_bytes) /
      workload.all_steps();
  if (rank == 0 && workload.grows()) {
    RETURN_IF_ERROR(CheckNewKeys(workload, *client));
  } else if (rank == 0) {
    RETURN_IF_ERROR(source ? CheckTable(workload, *source, *client)
                           : CheckDense(workload, *client));
  }
  RETURN_IF_ERROR(client->Close());
  return timings;
}

}  // namespace blockmap::bench

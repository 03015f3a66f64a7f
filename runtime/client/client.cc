// The public client: a ClientMachine whose links are served by other threads.
#include "blockmap/client.h"

#include "base/log.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/keys.h"
#include "plan/log_line.h"
#include "runtime/client/client_machine.h"
#include "runtime/client/connect.h"
#include "runtime/job/options.h"
#include "runtime/metrics/trace.h"
#include "runtime/server/lobby.h"
#include "runtime/transport/network.h"

namespace blockmap {
namespace {

using Column = client::ClientMachine::Column;
using KeyedRow = client::ClientMachine::KeyedRow;

class ConnectedClient final : public InnerClient {
 public:
  ConnectedClient(BlockMap map, std::function<bool()> is_interrupted)
      : map_(std::move(map)), is_interrupted_(std::move(is_interrupted)) {
    for (int index = 0; index < std::ssize(map_.variables); ++index) {
      indexes_[map_.variables[index].name] = index;
    }
  }

  ~ConnectedClient() override {
    if (network_ != nullptr) End("its client was destroyed without Close");
  }

  absl::Status Join(const JobOptions& options, int rank, const protocol::Terms& terms) {
    const std::string role = absl::StrCat("trainer ", rank);
    const auto log = [role](const std::string& message) { Log(role, message); };
    log(BlockMapLogLine(map_));
    ASSIGN_OR_RETURN(trace_, Trace::Open(options.trace, role, rank, {"steps"}));
    ASSIGN_OR_RETURN(buffers_,
                     client::Buffers::Create(map_, options.transport == Transport::kAuto));
    machine_.emplace(options, map_, rank, *buffers_, log, terms);
    machine_->PassOn(TakeSaveRequest);
    ASSIGN_OR_RETURN(network_,
                     transport::Network::Start(*machine_, buffers_->descriptor(), options));
    for (int index = 0; index < std::ssize(map_.pservers); ++index) {
      network_->Dial(index, map_.pservers[index]);
    }
    if (rank == 0) RETURN_IF_ERROR(SendPlanToThoseWithout(options));
    return Wait();
  }

  const BlockMap& map() const override { return map_; }
  int trainers() const override { return map_.trainers; }
  absl::StatusOr<int> Find(const std::string& variable) const override {
    if (const auto found = indexes_.find(variable); found != indexes_.end()) return found->second;
    return BadInput("the pservers serve no variable ", Quote(variable));
  }
  std::span<const std::byte> Parameter(int variable) const override {
    return buffers_->Parameter(variable);
  }
  std::span<std::byte> Gradient(int variable) override { return buffers_->Gradient(variable); }

  std::vector<FilePages> Pages() const override { return buffers_->Pages(); }

  // Ids are sorted without the lock, since the pings that prove us alive need it.
  absl::Status PullRows(int variable, std::span<const int64_t> ids,
                        std::span<std::byte> rows) override {
    ASSIGN_OR_RETURN(const Variable* table, machine_->VariableAt(variable));
    const Trace::Span span(trace_, "pull rows", steps(), variable);
    RETURN_IF_ERROR(pulled_.Sort(*table, ids, rows.size()));
    return Call([&] { return machine_->PullRows(variable, pulled_, rows); });
  }
  absl::Status PushRows(int variable, std::span<const int64_t> ids,
                        std::span<const std::byte> rows) override {
    ASSIGN_OR_RETURN(const Variable* table, machine_->VariableAt(variable));
    const Trace::Span span(trace_, "push rows", steps(), variable);
    RETURN_IF_ERROR(pushed_.Sort(*table, ids, rows.size(), &machine_->last_pull(variable)));
    pushed_.KeepValuesIn(machine_->RoomForPushedRows(variable));
    pushed_.Merge(rows.data());
    return Call([&] { return machine_->PushRows(variable, pushed_); });
  }
  absl::Status SetLearningRate(double rate) override {
    return Call([&] { return machine_->SetLearningRate(rate); });
  }
  absl::Status BeginStep(int64_t samples) override {
    return Begin(samples, protocol::kCountedSamples);
  }
  absl::Status BeginUncountedStep() override { return Begin(1, protocol::kUncountedSamples); }
  absl::Status Push(int variable) override {
    RETURN_IF_ERROR(machine_->VariableAt(variable).status());
    const Trace::Span span(trace_, "push", steps(), variable);
    const bool is_as_offered = machine_->IsAsOffered(variable);
    return Call([&] { return machine_->Push(variable, is_as_offered); });
  }
  absl::Status Offer(int variable) override {
    RETURN_IF_ERROR(Call([&] { return machine_->CheckCanOffer(variable); }));
    const Trace::Span span(trace_, "offer", steps() + 1, variable);
    ASSIGN_OR_RETURN(const bool is_due, machine_->CopyForOffer(variable));
    if (!is_due) return absl::OkStatus();
    return Call([&] {
      machine_->Offer(variable);
      return absl::OkStatus();
    });
  }
  absl::Status Skip(int variable) override {
    return Call([&] { return machine_->Skip(variable); });
  }
  absl::Status PushScalar(const std::string& name, double value) override {
    return Call([&] { return machine_->PushScalar(name, value); });
  }
  absl::Status Pull() override {
    RETURN_IF_ERROR(Call([&] { return machine_->Pull(); }));
    has_pulled_ = true;
    return absl::OkStatus();
  }
  absl::Status Wait() override {
    trace_.Begin(0, "wait", steps());
    WaitUntil([&] { return !machine_->is_waiting(); });
    trace_.End(0);
    RETURN_IF_ERROR(Call(absl::OkStatus));
    machine_->DeliverRows();
    if (std::exchange(has_pulled_, false)) trace_.EndStep(steps(), map_);
    return absl::OkStatus();
  }
  absl::Status Finish(bool await_others) override {
    return Call([&] { return machine_->Finish(await_others); });
  }
  absl::Status Read(const std::string& persistable, int64_t offset_elements,
                    std::span<std::byte> values) override {
    RETURN_IF_ERROR(Call([&] { return machine_->Read(persistable, offset_elements, values); }));
    return Wait();
  }
  absl::Status Write(const std::string& persistable, int64_t offset_elements,
                     std::span<const std::byte> values) override {
    RETURN_IF_ERROR(Call([&] { return machine_->AskLeaveToWrite(); }));
    RETURN_IF_ERROR(Wait());
    while (!values.empty()) {
      RETURN_IF_ERROR(
          Call([&] { return machine_->WriteSome(persistable, offset_elements, values); }));
      RETURN_IF_ERROR(Wait());
    }
    return absl::OkStatus();
  }
  absl::StatusOr<std::vector<int64_t>> ReadKeys(int variable) override {
    RETURN_IF_ERROR(machine_->HashedTableAt(variable).status());
    ASSIGN_OR_RETURN(const std::vector<std::byte> codes, List({variable}));
    std::vector<int64_t> keys;
    keys.reserve(codes.size() / sizeof(int64_t));
    for (const int64_t code : protocol::ItemsOf<int64_t>(codes)) keys.push_back(KeyOfCode(code));
    return keys;
  }
  absl::StatusOr<std::vector<std::byte>> ReadColumn(const std::string& persistable) override {
    ASSIGN_OR_RETURN(const Column column, machine_->FindColumn(persistable));
    return List(column);
  }
  absl::Status WriteRows(int variable, std::span<const int64_t> keys,
                         std::span<const std::byte> rows) override {
    ASSIGN_OR_RETURN(const Variable* table, machine_->HashedTableAt(variable));
    const size_t row_bytes = table->row_elements() * table->element_bytes();
    if (rows.size() != keys.size() * row_bytes) {
      return BadInput("the rows of ", Counted(std::ssize(keys), "key"), " of ", Quote(table->name),
                      " take ", keys.size() * row_bytes, " bytes, not ", rows.size());
    }
    return WriteColumn(table->name, keys, rows);
  }
  absl::Status WriteColumn(const std::string& persistable, std::span<const int64_t> keys,
                           std::span<const std::byte> rows) override {
    ASSIGN_OR_RETURN(const Column column, machine_->FindColumn(persistable));
    RETURN_IF_ERROR(Call([&] { return machine_->AskLeaveToWrite(); }));
    RETURN_IF_ERROR(Wait());
    const size_t row_bytes = rows.size() / std::max<size_t>(keys.size(), 1);
    const size_t most = protocol::kMaxRangeBytes / (sizeof(int64_t) + row_bytes);
    for (size_t first = 0; first < keys.size(); first += most) {
      // Backwards, so that a key which is given twice keeps the last of its rows.
      std::vector<KeyedRow> some;
      for (size_t i = std::min(first + most, keys.size()); i-- > first;) {
        some.emplace_back(CodeOfKey(keys[i]), rows.subspan(i * row_bytes, row_bytes));
      }
      std::ranges::stable_sort(some, {}, &KeyedRow::first);
      const auto is_same = [](const KeyedRow& a, const KeyedRow& b) { return a.first == b.first; };
      some.erase(std::unique(some.begin(), some.end(), is_same), some.end());
      RETURN_IF_ERROR(Exchange([&] { machine_->WriteRows(column, some); }));
    }
    return absl::OkStatus();
  }
  absl::Status RetainKeys(int variable, std::span<const int64_t> keys) override {
    RETURN_IF_ERROR(machine_->HashedTableAt(variable).status());
    RETURN_IF_ERROR(Call([&] { return machine_->AskLeaveToWrite(); }));
    RETURN_IF_ERROR(Wait());
    std::vector<int64_t> codes(keys.size());
    std::ranges::transform(keys, codes.begin(), CodeOfKey);
    std::ranges::sort(codes);
    codes.erase(std::unique(codes.begin(), codes.end()), codes.end());
    std::span<const int64_t> rest = codes;
    for (int64_t shard = 0; shard < Hashing::kShards;) {
      RETURN_IF_ERROR(Exchange([&] { machine_->RetainSomeKeys(variable, shard, rest); }));
    }
    return absl::OkStatus();
  }
  absl::Status Refresh() override {
    RETURN_IF_ERROR(Call([&] { return machine_->Refresh(); }));
    return Wait();
  }
  absl::StatusOr<bool> AllReduce(const std::string& purpose, Reduction reduction,
                                 std::span<double> values) override {
    RETURN_IF_ERROR(Call([&] { return machine_->AllReduce(purpose, reduction, values); }));
    RETURN_IF_ERROR(Wait());
    return machine_->has_reduced();
  }
  absl::Status Close() override {
    if (closed_) return absl::OkStatus();
    RETURN_IF_ERROR(Wait());
    RETURN_IF_ERROR(Call([&] { return machine_->PrepareToLeave(); }));
    RETURN_IF_ERROR(Wait());
    RETURN_IF_ERROR(Call([&] { return machine_->Leave(); }));
    closed_ = true;
    network_->WaitUntil([&] { return machine_->is_over(); });
    trace_.Write(map_);
    return absl::OkStatus();
  }
  void Abort(const std::string& reason) override { End(reason); }

  int64_t steps() const override { return machine_->step(); }
  ValueOrigin origin() const override { return machine_->origin(); }
  const TrainerState& restored_state() const override { return machine_->restored_state(); }
  bool wants_state() const override {
    bool wants = false;
    network_->Call([&] { wants = machine_->wants_state(); });
    return wants;
  }
  absl::Status GiveState(const TrainerState& state) override { return Give(state, true); }
  absl::Status GiveStateForNow(const TrainerState& state) override { return Give(state, false); }
  absl::Status PostponeCheckpoint() override {
    return Call([&] { return machine_->PostponeCheckpoint(); });
  }
  absl::Status AwaitCheckpoint() override {
    RETURN_IF_ERROR(Call([&] { return machine_->AwaitCheckpoint(); }));
    RETURN_IF_ERROR(Wait());
    return Call([&] {
      const std::string failure = machine_->TakeSaveFailure();
      return failure.empty() ? absl::OkStatus() : absl::DataLossError(failure);
    });
  }
  bool is_checkpoint_urgent() const override {
    bool is_urgent = false;
    network_->Call([&] { is_urgent = machine_->is_save_urgent(); });
    return is_urgent;
  }
  const client::JobFlags& flags() const override { return machine_->flags(); }
  absl::Status AskForCheckpoint(bool and_stop) override {
    return Call([&] { return machine_->AskForCheckpoint(and_stop); });
  }

  double learning_rate() const override {
    double rate = 0;
    network_->Call([&] { rate = machine_->learning_rate(); });
    return rate;
  }
  Traffic traffic() const override {
    Traffic traffic;
    network_->Call([&] { traffic = machine_->traffic(); });
    return traffic;
  }

 private:
  absl::Status Exchange(absl::FunctionRef<void()> send) {
    RETURN_IF_ERROR(Call([&] {
      send();
      return absl::OkStatus();
    }));
    return Wait();
  }

  absl::StatusOr<std::vector<std::byte>> List(Column column) {
    client::ClientMachine::KeyListing listing = {column};
    while (listing.next_shard < Hashing::kShards) {
      RETURN_IF_ERROR(Call([&] { return machine_->AskKeys(listing); }));
      RETURN_IF_ERROR(Wait());
    }
    return std::move(listing.values);
  }

  absl::Status Begin(int64_t samples, protocol::SampleCount count) {
    RETURN_IF_ERROR(Call([&] { return machine_->BeginStep(samples, count); }));
    trace_.Begin(0, "step", steps());
    return absl::OkStatus();
  }

  absl::Status Give(const TrainerState& state, bool is_final) {
    ASSIGN_OR_RETURN(client::ClientMachine::PackedState packed, machine_->PackState(state));
    packed.is_final = is_final;
    return Call([&] { return machine_->GiveState(std::move(packed)); });
  }

  void WaitUntil(absl::FunctionRef<bool()> condition) {
    if (!is_interrupted_) return network_->WaitUntil(condition);
    while (!network_->WaitFor(std::chrono::milliseconds(100), condition)) {
      if (is_interrupted_()) network_->Call([&] { machine_->Abort("it was interrupted"); });
    }
  }

  absl::Status SendPlanToThoseWithout(const JobOptions& options) {
    for (size_t served = 0;; ++served) {
      std::optional<int> next;
      WaitUntil([&] {
        if (served < network_->planless().size()) next = network_->planless()[served];
        return next.has_value() || !machine_->is_waiting();
      });
      if (!next) return absl::OkStatus();
      RETURN_IF_ERROR(server::SendPlan(options, map_, *next));
    }
  }

  absl::Status Call(absl::FunctionRef<absl::Status()> call) {
    if (closed_) return BadInput("the client is closed");
    absl::Status status;
    network_->Call([&] { status = machine_->outcome() ? *machine_->outcome() : call(); });
    return status;
  }

  void End(const std::string& reason) {
    network_->Call([&] { machine_->Abort(reason); });
    network_->WaitUntil([&] { return machine_->is_over(); });
    trace_.Write(map_);
  }

  const BlockMap map_;
  const std::function<bool()> is_interrupted_;
  absl::flat_hash_map<std::string, int> indexes_;
  std::optional<client::Buffers> buffers_;
  std::optional<client::ClientMachine> machine_;
  client::RowBatch pulled_;
  client::RowBatch pushed_;
  Trace trace_;
  bool has_pulled_ = false;  // The next Wait ends the step.
  bool closed_ = false;
  std::unique_ptr<transport::Network> network_;  // Last, since its threads use the rest.
};

}  // namespace

absl::StatusOr<std::unique_ptr<Client>> Client::Connect(const JobOptions& options, int rank) {
  return ConnectOnTerms(options, rank, {});
}

absl::StatusOr<std::unique_ptr<InnerClient>> ConnectOnTerms(const JobOptions& options, int rank,
                                                            const protocol::Terms& terms,
                                                            std::function<bool()> is_interrupted) {
  ASSIGN_OR_RETURN(BlockMap map, ReadJobMap(options));
  RETURN_IF_ERROR(CheckRank(map, rank));
  auto client = std::make_unique<ConnectedClient>(std::move(map), std::move(is_interrupted));
  RETURN_IF_ERROR(client->Join(options, rank, terms));
  return client;
}

}  // namespace blockmap

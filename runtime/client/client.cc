// The public client. Work on ids and whole gradients is done on the caller's thread without the
// lock, since the pings that prove this process alive need it.
#include "blockmap/client.h"

#include "base/blame.h"
#include "base/log.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/log_line.h"
#include "runtime/client/connect.h"
#include "runtime/client/remote_store.h"
#include "runtime/job/options.h"
#include "runtime/metrics/trace.h"

namespace blockmap {
namespace {

class ConnectedClient final : public InnerClient {
 public:
  explicit ConnectedClient(BlockMap map) : map_(std::move(map)) {
    for (int index = 0; index < std::ssize(map_.variables); ++index) {
      indexes_[map_.variables[index].name] = index;
    }
  }

  ~ConnectedClient() override {
    if (session_ && session_->is_connected()) End("its client was destroyed without Close");
  }

  absl::Status Join(const JobOptions& options, int rank, const Terms& terms,
                    std::function<bool()> is_interrupted) {
    const std::string role = ProcessId::Trainer(rank).Name();
    reporter_ = MakeProcessReporter(role);
    LogBlockMap(role, map_);
    ASSIGN_OR_RETURN(trace_, Trace::Open(options.trace, role, rank, {"steps"}));
    ASSIGN_OR_RETURN(buffers_,
                     client::Buffers::Create(map_, options.transport == Transport::kAuto));
    session_ = std::make_unique<client::Session>(
        client::TrainerNode::Settings{options, rank, terms, TakeSaveRequest}, map_, *buffers_,
        *reporter_, std::move(is_interrupted));
    store_.emplace(map_, *session_);
    reader_.emplace(*session_);
    RETURN_IF_ERROR(session_->Connect());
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
  int64_t pages_version() const override { return buffers_->pages_version(); }

  absl::Status PullRows(int variable, std::span<const int64_t> ids,
                        std::span<std::byte> rows) override {
    RETURN_IF_ERROR(trainer().steps().VariableAt(variable).status());
    const Trace::Span span(trace_, "pull rows", steps(), variable);
    return reader_->Pull(variable, ids, rows, /*is_exact=*/false);
  }
  absl::Status ReadRows(int variable, std::span<const int64_t> ids,
                        std::span<std::byte> rows) override {
    RETURN_IF_ERROR(session_->Wait());
    RETURN_IF_ERROR(reader_->Pull(variable, ids, rows, /*is_exact=*/true));
    return session_->Wait();
  }
  absl::Status PrefetchRows(int variable, std::span<const int64_t> ids) override {
    const Trace::Span span(trace_, "prefetch", steps(), /*variable=*/-1);
    return reader_->Prefetch(variable, {&ids, 1});
  }
  absl::Status PrefetchTables(std::span<const client::TableIds> tables) override {
    const Trace::Span span(trace_, "prefetch", steps(), /*variable=*/-1);
    return reader_->Prefetch(tables);
  }
  absl::StatusOr<client::FeatureLookup> StartLookup(
      std::span<const client::Feature> features) override {
    const Trace::Span span(trace_, "look up", steps() + 1, /*variable=*/-1);
    return reader_->Start(features);
  }
  absl::Status ReadLookup(client::FeatureLookup& lookup,
                          std::span<const client::FeatureMatrix<std::byte>> outputs) override {
    RETURN_IF_ERROR(Wait());
    const Trace::Span span(trace_, "pool", steps() + 1, /*variable=*/-1);
    return lookup.Read(outputs);
  }
  absl::Status PushRows(int variable, std::span<const int64_t> ids,
                        std::span<const std::byte> rows) override {
    ASSIGN_OR_RETURN(const Variable* table, trainer().steps().VariableAt(variable));
    const Trace::Span span(trace_, "push rows", steps(), variable);
    RETURN_IF_ERROR(client::CheckRowBytes(*table, ids.size(), rows.size()));
    RETURN_IF_ERROR(pushed_.Sort(*table, {&ids, 1}, gradients().is_assigned(variable),
                                 trainer().lookups().last_pull(variable)));
    pushed_.KeepValuesIn(gradients().RoomForRows(variable));
    pushed_.Merge(rows.data());
    return session_->Call([&] { return gradients().PushRows(variable, pushed_); });
  }
  absl::Status SetLearningRate(double rate) override {
    return session_->Call([&] { return trainer().steps().SetLearningRate(rate); });
  }
  absl::Status BeginStep(int64_t samples) override { return Begin(samples, true); }
  absl::Status BeginUncountedStep() override { return Begin(1, false); }
  absl::Status BeginPreview(const client::PreviewRequest& request) override {
    return session_->Call([&] { return trainer().BeginPreview(request); });
  }
  std::optional<int64_t> awaited_after_collectives() const override {
    return session_->Look([&] { return trainer().previews().awaited_after_collectives(); });
  }
  absl::StatusOr<client::Preview> EndPreview() override {
    const Trace::Span span(trace_, "preview", steps() + 1, /*variable=*/-1);
    RETURN_IF_ERROR(session_->CallAndWait([&] { return trainer().Pull(); }));
    return trainer().previews().Take();
  }
  std::span<const std::byte> Combined(int variable) const override {
    return buffers_->Combined(variable);
  }
  absl::Status Assign(int variable) override {
    return session_->Queue([&] { return gradients().Assign(variable); });
  }
  absl::Status Push(int variable) override {
    RETURN_IF_ERROR(trainer().steps().VariableAt(variable).status());
    const Trace::Span span(trace_, "push", steps(), variable);
    const bool is_as_offered = gradients().IsAsOffered(variable);
    return session_->Queue([&] { return gradients().Push(variable, is_as_offered); });
  }
  absl::Status Offer(int variable) override {
    absl::StatusOr<bool> is_wanted;
    RETURN_IF_ERROR(
        session_->Call([&] { return (is_wanted = gradients().WantsOffer(variable)).status(); }));
    if (!*is_wanted) return absl::OkStatus();
    const Trace::Span span(trace_, "offer", steps() + 1, variable);
    ASSIGN_OR_RETURN(const bool is_due, gradients().CopyForOffer(variable));
    if (!is_due) return absl::OkStatus();
    return session_->Call([&] {
      gradients().Offer(variable);
      return absl::OkStatus();
    });
  }
  absl::Status Skip(int variable) override {
    return session_->Call([&] { return gradients().Skip(variable); });
  }
  absl::Status PushScalar(const std::string& name, double value) override {
    return session_->Call([&] { return trainer().steps().PushScalar(name, value); });
  }
  absl::Status Pull() override {
    bool awaits_rows = false;
    RETURN_IF_ERROR(session_->Call([&] {
      awaits_rows = trainer().steps().is_in_step() && trainer().awaits_rows();
      return awaits_rows ? absl::OkStatus() : trainer().Pull();
    }));
    if (awaits_rows) {
      RETURN_IF_ERROR(session_->Wait());
      RETURN_IF_ERROR(session_->Call([&] { return trainer().Pull(); }));
    }
    has_pulled_ = true;
    return absl::OkStatus();
  }
  absl::Status Wait() override {
    trace_.Begin(0, "wait", steps());
    absl::Status status = session_->Wait();
    trace_.End(0);
    if (status.ok() && std::exchange(has_pulled_, false)) trace_.EndStep(steps(), map_);
    return status;
  }
  absl::Status Finish(bool await_others) override {
    return session_->Call([&] {
      trainer().lookups().ForgetPrefetched();
      return trainer().steps().Finish(await_others);
    });
  }
  absl::Status Refresh() override {
    return session_->CallAndWait([&] { return trainer().Refresh(); });
  }
  absl::StatusOr<bool> AllReduce(const std::string& purpose, Reduction reduction,
                                 std::span<double> values) override {
    RETURN_IF_ERROR(session_->Call(
        [&] { return trainer().reductions().AllReduce(purpose, reduction, values); }));
    RETURN_IF_ERROR(Wait());
    return trainer().reductions().is_complete();
  }
  absl::Status SumOverStep(std::span<double> values) override {
    return session_->CallAndWait([&] { return trainer().reductions().SumOverStep(values); });
  }
  absl::Status Broadcast(const TrainerState& tensors, client::BroadcastTime time) override {
    ASSIGN_OR_RETURN(const auto packed, trainer().broadcasts().Pack(tensors));
    return session_->Call([&] { return trainer().broadcasts().Send(packed, time); });
  }
  std::vector<TensorFile> TakeBroadcasts() override {
    return session_->Look([&] { return trainer().broadcasts().TakeDue(); });
  }
  absl::Status Close() override {
    if (has_pulled_) RETURN_IF_ERROR(Wait());
    RETURN_IF_ERROR(session_->Close());
    // A script may run on, and a new process would find no job to go back to.
    if (std::exchange(is_replaceable_, false)) reporter_->Replaceable("it has left the job");
    trace_.Write(map_);
    return absl::OkStatus();
  }
  void Abort(const std::string& reason) override { End(reason); }

  absl::Status Read(const std::string& persistable, int64_t offset_elements,
                    std::span<std::byte> values) override {
    return store_->Read(persistable, offset_elements, values);
  }
  absl::Status Write(const std::string& persistable, int64_t offset_elements,
                     std::span<const std::byte> values) override {
    return store_->Write(persistable, offset_elements, values);
  }
  absl::StatusOr<std::vector<int64_t>> ReadKeys(int variable) override {
    return store_->ReadKeys(variable);
  }
  absl::StatusOr<std::vector<std::byte>> ReadColumn(const std::string& persistable) override {
    return store_->ReadColumn(persistable);
  }
  absl::Status WriteRows(int variable, std::span<const int64_t> keys,
                         std::span<const std::byte> rows) override {
    ASSIGN_OR_RETURN(const Variable* table, store_->HashedTableAt(variable));
    const size_t row_bytes = table->row_elements() * table->element_bytes();
    if (rows.size() != keys.size() * row_bytes) {
      return BadInput("the rows of ", Counted(std::ssize(keys), "key"), " of ", Quote(table->name),
                      " take ", keys.size() * row_bytes, " bytes, not ", rows.size());
    }
    return WriteColumn(table->name, keys, rows);
  }
  absl::Status WriteColumn(const std::string& persistable, std::span<const int64_t> keys,
                           std::span<const std::byte> rows) override {
    return store_->WriteColumn(persistable, keys, rows);
  }
  absl::Status RetainKeys(int variable, std::span<const int64_t> keys) override {
    return store_->RetainKeys(variable, keys);
  }

  const TrainerState& restored_state() const override { return checkpoints().restored_state(); }
  bool wants_state() const override {
    return session_->Look([&] { return checkpoints().wants_state(); });
  }
  absl::Status GiveState(const TrainerState& state) override { return Give(state, true); }
  absl::Status GiveStateForNow(const TrainerState& state) override { return Give(state, false); }
  absl::Status GiveResumePoint(const TrainerState& state) override {
    ASSIGN_OR_RETURN(client::StatePacker::Packed packed, checkpoints().PackOwn(state));
    if (!std::exchange(is_replaceable_, true)) reporter_->Replaceable("");
    return session_->Call([&] {
      trainer().GiveResumePoint(std::move(packed));
      return absl::OkStatus();
    });
  }
  void NoteIrreplaceable(const std::string& reason) override {
    is_replaceable_ = false;
    reporter_->Info("if this trainer is lost, the job goes back to its last checkpoint: " + reason);
    reporter_->Replaceable(reason);
  }
  void AbortForRestart(const std::string& reason) override {
    const auto fail = [&] {
      trainer().node().Fail(RestartIsNeeded(reason));
      return absl::OkStatus();
    };
    session_->Call(fail).IgnoreError();
    End(reason);
  }
  absl::Status PostponeCheckpoint() override {
    return session_->Call([&] { return checkpoints().Postpone(); });
  }
  absl::Status AwaitCheckpoint() override {
    RETURN_IF_ERROR(session_->CallAndWait([&] { return checkpoints().AwaitSave(); }));
    const std::string failure = session_->Look([&] { return checkpoints().TakeFailure(); });
    return failure.empty() ? absl::OkStatus() : absl::DataLossError(failure);
  }
  bool is_checkpoint_urgent() const override {
    return session_->Look([&] { return checkpoints().is_urgent(); });
  }
  absl::Status AskForCheckpoint(bool and_stop) override {
    return session_->Call([&] { return checkpoints().AskForSave(and_stop); });
  }

  int64_t steps() const override { return trainer().steps().step(); }
  ValueOrigin origin() const override { return trainer().parameters().origin(); }
  const client::JobFlags& flags() const override { return trainer().facts().flags; }
  double learning_rate() const override {
    return session_->Look([&] { return trainer().parameters().learning_rate(); });
  }
  std::optional<double> step_total() const override {
    return session_->Look([&] { return trainer().parameters().total(); });
  }
  Traffic traffic() const override {
    return session_->Look([&] { return trainer().links().traffic(); });
  }

 private:
  client::TrainerNode& trainer() const { return session_->trainer(); }
  client::Gradients& gradients() const { return trainer().gradients(); }
  client::Checkpoints& checkpoints() const { return trainer().checkpoints(); }

  absl::Status Begin(int64_t samples, bool is_counted) {
    RETURN_IF_ERROR(session_->Call([&] { return trainer().BeginStep(samples, is_counted); }));
    trace_.Begin(0, "step", steps());
    return absl::OkStatus();
  }

  absl::Status Give(const TrainerState& state, bool is_final) {
    ASSIGN_OR_RETURN(client::Checkpoints::PackedState packed, checkpoints().Pack(state));
    packed.is_final = is_final;
    return session_->Call([&] { return checkpoints().GiveState(std::move(packed)); });
  }

  void End(const std::string& reason) {
    session_->Abort(reason);
    trace_.Write(map_);
  }

  BlockMap map_;
  absl::flat_hash_map<std::string, int> indexes_;
  std::unique_ptr<Reporter> reporter_;
  std::optional<client::Buffers> buffers_;
  client::RowBatch pushed_;
  Trace trace_;
  bool is_replaceable_ = false;
  bool has_pulled_ = false;  // The next Wait ends the step.
  std::unique_ptr<client::Session> session_;
  std::optional<client::RemoteStore> store_;
  std::optional<client::RowReader> reader_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Client>> Client::Connect(const JobOptions& options, int rank) {
  return ConnectOnTerms(options, rank, {});
}

absl::StatusOr<std::unique_ptr<InnerClient>> ConnectOnTerms(const JobOptions& options, int rank,
                                                            const Terms& terms,
                                                            std::function<bool()> is_interrupted) {
  ASSIGN_OR_RETURN(BlockMap map, ReadJobMap(options));
  RETURN_IF_ERROR(CheckRank(map, rank));
  auto client = std::make_unique<ConnectedClient>(std::move(map));
  RETURN_IF_ERROR(client->Join(options, rank, terms, std::move(is_interrupted)));
  return client;
}

}  // namespace blockmap

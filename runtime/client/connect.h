// Client::Connect, for the built-in trainer and for Python.
#pragma once

#include <functional>

#include "blockmap/client.h"
#include "runtime/client/broadcasts.h"
#include "runtime/client/buffers.h"
#include "runtime/client/job_flags.h"
#include "runtime/client/preview.h"
#include "runtime/client/row_reader.h"
#include "runtime/job/terms.h"

namespace blockmap {

class InnerClient : public Client {
 public:
  virtual std::vector<FilePages> Pages() const = 0;
  // It goes up, within a call that waits for values, when other files come to lie behind them.
  virtual int64_t pages_version() const = 0;
  // Asks for the rows of all these features at once. The other call waits for them, and pools them.
  virtual absl::StatusOr<client::FeatureLookup> StartLookup(
      std::span<const client::Feature> features) = 0;
  virtual absl::Status ReadLookup(client::FeatureLookup& lookup,
                                  std::span<const client::FeatureMatrix<std::byte>> outputs) = 0;
  // Like PrefetchRows, for several tables and several lookups of each.
  virtual absl::Status PrefetchTables(std::span<const client::TableIds> tables) = 0;
  // Like WriteRows, for a hashed table or for a tensor of its optimizer's state.
  virtual absl::Status WriteColumn(const std::string& persistable, std::span<const int64_t> keys,
                                   std::span<const std::byte> rows) = 0;
  // The reverse, for all keys in the order of ReadKeys.
  virtual absl::StatusOr<std::vector<std::byte>> ReadColumn(const std::string& persistable) = 0;
  // Like WriteRows, but drops all other keys of the table, and changes no row.
  virtual absl::Status RetainKeys(int variable, std::span<const int64_t> keys) = 0;
  // Like BeginStep(1), for a script that does not say how many samples its batch has. Pservers then
  // log no samples a second.
  virtual absl::Status BeginUncountedStep() = 0;
  // In sync mode, begins what is sent like a step without scalars, and changes nothing. It lets the
  // trainer see the gradients that a step would combine now. Each other trainer counts with its own
  // preview or step.
  virtual absl::Status BeginPreview(const client::PreviewRequest& request) = 0;
  // While another trainer's preview waits for this one, the collectives of its request. Any thread
  // may ask.
  virtual std::optional<int64_t> awaited_after_collectives() const = 0;
  // In place of Pull and Wait.
  virtual absl::StatusOr<client::Preview> EndPreview() = 0;
  // The dense gradient of the last preview.
  virtual std::span<const std::byte> Combined(int variable) const = 0;
  // Within a step: the Push or PushRows that follows has new values of the variable in place of a
  // gradient. The other trainers must skip it.
  virtual absl::Status Assign(int variable) = 0;
  // The first sum over variables in the last step's update, such as a squared norm.
  virtual std::optional<double> step_total() const = 0;
  // Between sync steps, sends the tensors to the other trainers, and waits for nothing. They must
  // all have joined, as they have after any step or AllReduce.
  virtual absl::Status Broadcast(const TrainerState& tensors, client::BroadcastTime time) = 0;
  virtual std::vector<TensorFile> TakeBroadcasts() = 0;
  // Like GiveState, but a checkpoint that is due goes on waiting for that call or for a step.
  virtual absl::Status GiveStateForNow(const TrainerState& state) = 0;
  // Between steps, in place of GiveState while wants_state(): the job could not resume from here.
  // The checkpoint is due again after the next step or AllReduce. A sync job saves once all
  // trainers give their state at the same step. In an async one, those that have given it wait for
  // the rest. A GiveState that follows still counts, and the save at the job's end asks no one.
  virtual absl::Status PostponeCheckpoint() = 0;
  // Whether the job must stop, so that a trainer is to give its state wherever it is.
  virtual bool is_checkpoint_urgent() const = 0;
  // Between steps, waits until the checkpoint that has this trainer's state is written. If that
  // fails it gives kDataLoss, and the job goes on.
  virtual absl::Status AwaitCheckpoint() = 0;
  // If flags().replaces_trainers: the state from which another process would go on in this one's
  // place. Between steps it holds until the next step or AllReduce is over, or a Write begins.
  // Within a step, before Pull, it is the state for after that step.
  virtual absl::Status GiveResumePoint(const TrainerState& state) = 0;
  // Says why this trainer gives none, or no more.
  virtual void NoteIrreplaceable(const std::string& reason) = 0;
  // Like Abort, for a process that cannot go on from its resume point, while a checkpoint may do.
  virtual void AbortForRestart(const std::string& reason) = 0;

  virtual const client::JobFlags& flags() const = 0;
};

// Pservers refuse a trainer whose terms are not the job's. While a call waits it asks
// `is_interrupted` ten times a second, and ends the job if that says so.
absl::StatusOr<std::unique_ptr<InnerClient>> ConnectOnTerms(
    const JobOptions& options, int rank, const Terms& terms,
    std::function<bool()> is_interrupted = nullptr);

}  // namespace blockmap

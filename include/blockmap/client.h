// A trainer's connection to the pservers of a job. docs/client.md has a whole example.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "blockmap/block_map.h"

namespace blockmap {

enum class Transport {
  kAuto,  // Shared memory with processes of this host, and TCP with the others.
  kTcp,
};

// What every process of a job is told.
struct JobOptions {
  std::filesystem::path plan;         // The folder that Transpile wrote.
  std::vector<std::string> pservers;  // "HOST:PORT" in the plan's order. Empty: the plan's own.
  std::optional<int> trainers;        // Absent: the plan's count.
  Transport transport = Transport::kAuto;
  // How long the other processes may take to start.
  std::chrono::milliseconds connect_timeout = std::chrono::minutes(5);
  // A process that is dead or stopped ends the job within this time. A slow one does not.
  std::chrono::milliseconds failure_timeout = std::chrono::seconds(20);
  // If set, ends a job that has waited so long for a slow process.
  std::optional<std::chrono::milliseconds> step_timeout;
  // If set, the process adds a timeline of its steps to this file, for Perfetto.
  std::filesystem::path trace;
  // The file of `blockmap credentials`, for TLS. Empty: that in $BLOCKMAP_CREDENTIALS, if any.
  std::filesystem::path credentials;
  // No TLS, on any address and whatever that variable says.
  bool insecure = false;
  // If set, the job records there which rows of its tables were touched, for Transpile.
  std::filesystem::path profile;
};

// What a trainer keeps for itself, and a checkpoint must hold.
struct TrainerState {
  struct Tensor {
    std::string dtype;  // "float32"
    std::vector<int64_t> shape;
    std::span<const std::byte> bytes;  // Not always aligned for the type.
  };

  std::string notes;  // Where it is in the data, as UTF-8 of at most 64 KiB.
  // The same as a number. A job that resumes with another trainer count gives every trainer the
  // state that has the least.
  int64_t position = 0;
  // The map's persistables that no pserver serves, and up to 64 MiB under any other names. Frozen
  // ones are taken from trainer 0 alone, and travel again only if they have changed.
  std::map<std::string, Tensor> tensors;
};

// Bytes of messages, and of buffers shared in place of messages, since connecting.
struct Traffic {
  int64_t sent_bytes = 0;
  int64_t received_bytes = 0;
};

enum class Reduction { kSum, kMin, kMax };

// Where the values came from that a trainer found when it connected.
enum class ValueOrigin {
  kStartupProgram,
  kInitFile,  // The same, less what the pservers' --init has replaced.
  kTraining,  // A checkpoint, or this job's own steps.
  // What --continue-from has kept of another model's checkpoint. The rest is the startup program's.
  kChangedModel,
};

// A step is BeginStep, one Push, PushRows or Skip for each updated variable, Pull and Wait.
//
// Variables are named by their index in map().variables. Values are in the variable's own dtype,
// row-major. One thread at a time may call a client. A call that is out of turn or has a bad
// argument gives kInvalidArgument and changes nothing. Any other failure has ended the job, names
// the process that caused it, and is returned by every later call.
class Client {
 public:
  // Logs the block map, waits for the pservers and fetches the initial parameters.
  static absl::StatusOr<std::unique_ptr<Client>> Connect(const JobOptions& options, int rank);

  // Without an earlier Close, this ends the job as a failure.
  virtual ~Client() = default;

  virtual const BlockMap& map() const = 0;
  virtual int trainers() const = 0;
  virtual absl::StatusOr<int> Find(const std::string& variable) const = 0;

  // The client owns both buffers, and their addresses hold until it is destroyed. From a variable's
  // Push (or from BeginStep without samples, or Finish) until Wait returns, the pservers may use
  // them: the parameter must not be read, nor the gradient written.
  //
  // The whole variable, which may be mapped read-only. Empty if the map says `pull_rows`.
  virtual std::span<const std::byte> Parameter(int variable) const = 0;
  // Where to write the whole gradient. Empty if the map says `push_rows`.
  virtual std::span<std::byte> Gradient(int variable) = 0;

  // Asks for the rows `ids`, which may repeat, and writes them to `rows` by the time Wait returns.
  // `rows` must live until then. A table may have one request at a time, and none after its push.
  virtual absl::Status PullRows(int variable, std::span<const int64_t> ids,
                                std::span<std::byte> rows) = 0;
  // Between Pull and Wait: has the pservers send these rows along with the step's result. A
  // PullRows of the same ids before the next Pull then waits for nothing, and gives the same bits.
  virtual absl::Status PrefetchRows(int variable, std::span<const int64_t> ids) = 0;
  // Like PullRows and Wait, but the rows are exact also if the plan has a `transit_dtype`.
  virtual absl::Status ReadRows(int variable, std::span<const int64_t> ids,
                                std::span<std::byte> rows) = 0;

  // Sets the optimizers' rate from the next BeginStep on. Per-parameter factors still apply. If
  // sync trainers differ, the lowest rank counts. A program with a schedule of its own refuses it.
  virtual absl::Status SetLearningRate(double rate) = 0;

  // Between steps: starts sending Gradient(variable), which may still change. Its next Push sends
  // it again only if it has. No pserver acts on an offer, and on one host it costs nothing.
  virtual absl::Status Offer(int variable) = 0;

  // `samples` weighs this trainer's gradient in a mean. With none, it pushes nothing.
  virtual absl::Status BeginStep(int64_t samples) = 0;
  // Starts sending Gradient(variable).
  virtual absl::Status Push(int variable) = 0;
  // Sends a gradient of the rows `ids`, with the rows of a repeated id added up. Copies both.
  virtual absl::Status PushRows(int variable, std::span<const int64_t> ids,
                                std::span<const std::byte> rows) = 0;
  // Says that this trainer has no gradient of it. That counts as zero if another has one. If none
  // has, the variable, its state and its optimizer's counters stay as they are.
  virtual absl::Status Skip(int variable) = 0;
  // Sends an input of the trainer program's blockmap_push_scalars.
  virtual absl::Status PushScalar(const std::string& name, double value) = 0;
  // Ends the step's pushes, and asks for the updated parameters.
  virtual absl::Status Pull() = 0;
  // Returns once all that was asked for has arrived.
  virtual absl::Status Wait() = 0;

  // Says that this trainer takes no more steps, so that the others go on without it. With
  // `await_others`, Wait then returns when all have finished, and the parameters are final.
  // Without it, they may change at any time and must not be read again.
  virtual absl::Status Finish(bool await_others) = 0;
  // Between steps, copies a range of any persistable that pservers hold, optimizer state included.
  virtual absl::Status Read(const std::string& persistable, int64_t offset_elements,
                            std::span<std::byte> values) = 0;
  // The reverse of Read. No other trainer may use the persistable meanwhile, so they meet in an
  // AllReduce before and after, and then all call Refresh.
  virtual absl::Status Write(const std::string& persistable, int64_t offset_elements,
                             std::span<const std::byte> values) = 0;
  // Between steps: the keys of a hashed table that have rows, in an order that no layout changes.
  virtual absl::StatusOr<std::vector<int64_t>> ReadKeys(int variable) = 0;
  // Like Write, for a hashed table: gives `keys` these rows, and keeps the state that they have.
  virtual absl::Status WriteRows(int variable, std::span<const int64_t> keys,
                                 std::span<const std::byte> rows) = 0;
  // Between steps, fetches the parameters again.
  virtual absl::Status Refresh() = 0;
  // Between steps, waits for all trainers that have not finished, and combines up to 65,536 values
  // in rank order. The job ends unless all give the same `purpose`, reduction and count. False if
  // others cannot come until this trainer takes a step: take one without samples, and call again.
  virtual absl::StatusOr<bool> AllReduce(const std::string& purpose, Reduction reduction,
                                         std::span<double> values) = 0;
  // In sync mode, before a step's pushes: sums the values over the trainers that have samples in
  // that step, all of which must call it. It serves the op `blockmap_sum_over_trainers`.
  virtual absl::Status SumOverStep(std::span<double> values) = 0;
  // Finishes if need be, and leaves the job. Pservers exit when every trainer has left.
  virtual absl::Status Close() = 0;
  // Ends the job, and tells every other process why.
  virtual void Abort(const std::string& reason) = 0;

  // The steps that this rank has begun, those before a restart included.
  virtual int64_t steps() const = 0;
  virtual ValueOrigin origin() const = 0;
  // What this rank had given when the job was saved or the rank was lost; else empty. After
  // --continue-from it has no notes or position. Its bytes live as long as the client.
  virtual const TrainerState& restored_state() const = 0;
  // True after connecting to a job with checkpoints, and after each step that one is to follow.
  virtual bool wants_state() const = 0;
  // Between steps: copies what checkpoints hold of this trainer from now on. Call it whenever
  // wants_state(), and before Finish. A checkpoint does not wait for it past the next BeginStep.
  virtual absl::Status GiveState(const TrainerState& state) = 0;
  // For one after a step or an AllReduce soon to come. With `and_stop` the job then ends, with
  // kAborted.
  virtual absl::Status AskForCheckpoint(bool and_stop) = 0;

  // The rate of the last step: the first in map().learning_rates. 0 before that, or without one.
  virtual double learning_rate() const = 0;
  virtual Traffic traffic() const = 0;
};

}  // namespace blockmap

// All that one pserver holds: its blocks, their state, and the compiled update.
//
// Threads: no call is tied to a thread. Read, GatherRows and CheckDevice may run on any number of
// threads at once, but the caller must keep them apart from whatever changes blocks: Round::Work,
// Write, and the non-const methods of a HashedBlock. The setters, Round::Begin and
// Round::GiveTotals change only single numbers, and so conflict only with a Read of those.
#pragma once

#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "plan/plan.h"
#include "runtime/kernels/device.h"
#include "runtime/store/changed_rows.h"
#include "runtime/store/hashed_block.h"
#include "runtime/tensors/safetensors.h"
#include "runtime/update/column_binding.h"
#include "runtime/update/compile.h"

namespace blockmap::update {

struct ShardOptions {
  uint64_t seed = 0;
  bool shareable = false;  // Whether trainers may map the arena.
  // The rest is for hashed tables, which make their rows during training.
  const Program* startup = nullptr;
  std::optional<int64_t> max_resident_bytes;
  std::function<void(const std::string& message)> warn;
};

// A range of a persistable that a pserver has.
struct Holding {
  const Persistable* persistable;
  int64_t offset_elements;
  int64_t element_bytes;
  std::span<std::byte> values;
  int block;  // That it is or is the state of, in the arena. -1 if it is replicated.
};

class Shard {
 public:
  // `map` and `device` must outlive the result. It gets its values from Initialize or through its
  // Holdings, and is ready after MoveToDevice.
  static absl::StatusOr<std::unique_ptr<Shard>> Create(const BlockMap& map, int pserver,
                                                       const Program& main,
                                                       const ShardOptions& options,
                                                       kernels::Device& device);
  // `initial_values` may be null.
  absl::Status Initialize(const Program& startup, const TensorFile* initial_values);
  // Hashed tables are not among them.
  std::vector<Holding> Holdings() const;
  const std::vector<HashedBlock*>& hashed_blocks() const { return hashed_blocks_; }
  // Both are null unless the block belongs to a hashed table.
  HashedBlock* hashed(int block) const { return hashed_[block].get(); }
  ColumnBinding* binding(int block) const { return bindings_[block].get(); }
  // Whoever changes a block notes it here, or through NoteWrite.
  ChangedRows& changed_rows(int block) const { return changed_rows_[block]; }
  absl::Status MoveToDevice();
  static absl::Status CheckCanRun(const BlockMap& map, const Program& main, const Program& startup);

  uint64_t seed() const { return seed_; }
  const BlockMap& map() const { return map_; }
  kernels::Device& device() const { return device_; }
  absl::Status CheckDevice() const;
  const PserverArena& arena() const { return arena_; }
  const Mapping& arena_memory() const { return arena_memory_; }
  const Compiled& compiled() const { return compiled_; }
  // The host's copy is up to date if the block is in the arena. Use Read for any other block.
  std::span<std::byte> values(int block) const { return values_[block]; }

  // These copy the up-to-date values, wherever the device keeps them. On a CPU they take no lock,
  // and a large GatherRows uses the device's helper threads if those are free. On a GPU calls take
  // turns, because they share one stream and its staging buffer.
  void Read(std::span<const std::byte> values, std::byte* out) const;
  void GatherRows(int block, std::span<const int64_t> rows, std::byte* out) const;
  void GatherRows(const Holding& holding, std::span<const int64_t> rows, std::byte* out) const;
  void Write(std::span<std::byte> values, const std::byte* from) const;
  // For a range that Range has accepted.
  void NoteWrite(int64_t persistable, int64_t offset_elements, int64_t size_elements) const;

  // A range of map().persistables[persistable] that lies within one block.
  absl::StatusOr<std::span<std::byte>> Range(int64_t persistable, int64_t offset_elements,
                                             int64_t size_elements) const;

  // False if the program works the rate out itself.
  bool rate_is_settable() const { return rate_is_settable_; }
  void SetRate(double rate) const;
  // The first of the map's rates, or NaN if this pserver does not have it.
  double rate() const;
  void SetStepNumber(int64_t step) const { step_number_->set_scalar(static_cast<double>(step)); }
  // By the index in compiled().received_scalars.
  void SetScalar(size_t index, double value) const { scalars_[index]->set_scalar(value); }

 private:
  struct Piece {
    int64_t offset_elements;
    Tensor* tensor;
    int block;
  };

  std::unique_lock<std::mutex> LockIfOnGpu() const;
  Shard(const BlockMap& map, int pserver, kernels::Device& device);
  absl::Status Allocate(const Program& main, bool shareable);
  void FindPieces();
  absl::Status MakeHashedBlocks(const Program& main, const ShardOptions& options);
  void FindRates(const Program& main);

  const BlockMap& map_;
  kernels::Device& device_;
  const PserverArena arena_;
  Mapping arena_memory_;
  std::shared_ptr<void> arena_pin_;
  Mapping other_memory_;
  Scope scope_;
  Compiled compiled_;
  std::vector<std::span<std::byte>> values_;
  std::vector<std::vector<Piece>> pieces_;                // By persistable, in order of offset.
  std::vector<std::unique_ptr<HashedBlock>> hashed_;      // By block.
  std::vector<std::unique_ptr<ColumnBinding>> bindings_;  // By block.
  mutable std::vector<ChangedRows> changed_rows_{arena_.blocks.size()};
  std::vector<HashedBlock*> hashed_blocks_;
  std::vector<Tensor*> scalars_;
  std::vector<Tensor*> base_rates_;
  bool rate_is_settable_ = true;
  const Tensor* first_rate_ = nullptr;
  Tensor* step_number_ = nullptr;
  uint64_t seed_ = 0;
  bool is_on_host_ = true;
  mutable std::mutex gpu_mutex_;
};

}  // namespace blockmap::update

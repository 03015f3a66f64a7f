#include "runtime/update/shard.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "base/log.h"
#include "base/round_up.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/op_traits.h"
#include "runtime/store/written_values.h"
#include "runtime/tensors/mapped_file.h"
#include "runtime/update/hashed_setup.h"

namespace blockmap::update {

Shard::Shard(const BlockMap& map, int pserver, kernels::Device& device)
    : map_(map), device_(device), arena_(std::move(PserverArenas(map)[pserver])) {}

absl::StatusOr<std::unique_ptr<Shard>> Shard::Create(const BlockMap& map, int pserver,
                                                     const Program& main,
                                                     const ShardOptions& options,
                                                     kernels::Device& device) {
  std::unique_ptr<Shard> shard(new Shard(map, pserver, device));
  shard->seed_ = options.seed;
  RETURN_IF_ERROR(shard->Allocate(main, options.shareable));
  shard->FindPieces();
  ASSIGN_OR_RETURN(shard->compiled_,
                   Compile(map, shard->arena_, main, options.seed, true, shard->scope_));
  for (const std::string& name : shard->compiled_.received_scalars) {
    shard->scalars_.push_back(&shard->scope_[name]);
  }
  RETURN_IF_ERROR(shard->MakeHashedBlocks(main, options));
  shard->FindRates(main);
  shard->step_number_ = &StepNumberIn(shard->scope_);
  return shard;
}

absl::Status Shard::MakeHashedBlocks(const Program& main, const ShardOptions& options) {
  hashed_.resize(arena_.blocks.size());
  bindings_.resize(arena_.blocks.size());
  for (size_t block = 0; block < hashed_.size(); ++block) {
    if (!arena_.blocks[block].variable->hashing) continue;
    CHECK(options.startup != nullptr);
    const HashedOptions hashed_options = {seed_, options.max_resident_bytes, options.warn};
    const HashedSetup setup = {map_, main, *options.startup, device_.pool(), hashed_options};
    ASSIGN_OR_RETURN(hashed_[block], MakeHashedBlock(setup, arena_.blocks[block]));
    ASSIGN_OR_RETURN(bindings_[block],
                     ColumnBinding::Create(*hashed_[block], scope_, compiled_.passes[block]));
    hashed_blocks_.push_back(hashed_[block].get());
  }
  return absl::OkStatus();
}

std::vector<Holding> Shard::Holdings() const {
  std::vector<Holding> holdings;
  for (size_t index = 0; index < pieces_.size(); ++index) {
    for (const Piece& piece : pieces_[index]) {
      holdings.push_back({&map_.persistables[index], piece.offset_elements,
                          DataTypeBytes(piece.tensor->dtype()), piece.tensor->bytes(),
                          piece.block});
    }
  }
  return holdings;
}

std::unique_lock<std::mutex> Shard::LockIfOnGpu() const {
  return is_on_host_ ? std::unique_lock<std::mutex>() : std::unique_lock(gpu_mutex_);
}

void Shard::Read(std::span<const std::byte> values, std::byte* out) const {
  const std::unique_lock lock = LockIfOnGpu();
  device_.Read(values, out);
}

void Shard::Write(std::span<std::byte> values, const std::byte* from) const {
  const std::unique_lock lock = LockIfOnGpu();
  device_.Write(values, from);
}

void Shard::GatherRows(int block, std::span<const int64_t> rows, std::byte* out) const {
  if (hashed_[block] != nullptr) return hashed_[block]->Gather(rows, out);
  const std::unique_lock lock = LockIfOnGpu();
  device_.GatherRows(values_[block].data(), rows, arena_.blocks[block].row_bytes(), out);
}

void Shard::GatherRows(const Holding& holding, std::span<const int64_t> rows,
                       std::byte* out) const {
  const int64_t row_bytes = arena_.blocks[holding.block].row_elements * holding.element_bytes;
  const std::unique_lock lock = LockIfOnGpu();
  device_.GatherRows(holding.values.data(), rows, row_bytes, out);
}

void Shard::NoteWrite(int64_t persistable, int64_t offset_elements, int64_t size_elements) const {
  const Piece& piece = *(
      std::ranges::upper_bound(pieces_[persistable], offset_elements, {}, &Piece::offset_elements) -
      1);
  if (piece.block < 0 || !changed_rows_[piece.block].takes_notes()) return;
  if (piece.tensor->elements() != arena_.blocks[piece.block].block->size_elements) {
    return changed_rows_[piece.block].NoteAll();
  }
  const int64_t width = arena_.blocks[piece.block].row_elements;
  const int64_t start = offset_elements - piece.offset_elements;
  for (int64_t row = start / width; row * width < start + size_elements; ++row) {
    changed_rows_[piece.block].Note(row);
  }
}

absl::Status Shard::CheckDevice() const {
  const std::unique_lock lock = LockIfOnGpu();
  const std::string failure = device_.failure();
  return failure.empty() ? absl::OkStatus() : absl::InternalError(failure);
}

absl::Status Shard::MoveToDevice() {
  std::vector<std::span<std::byte>> arrays;
  std::vector<std::span<std::byte>> unserved;
  for (size_t block = 0; block < values_.size(); ++block) {
    const std::byte* served =
        arena_.blocks[block].variable->pull_rows ? nullptr : values_[block].data();
    for (const BlockPass& pass : compiled_.passes[block]) {
      for (const kernels::Operand& operand : pass.operands) {
        if (operand.memory == nullptr) continue;
        arrays.emplace_back(static_cast<std::byte*>(operand.memory), values_[block].size());
        if (operand.memory != served && !operand.is_host_written) unserved.push_back(arrays.back());
      }
    }
    if (served != nullptr) arrays.push_back(values_[block]);
  }
  is_on_host_ = !device_.Upload(arrays);
  if (is_on_host_) return CheckDevice();
  for (const std::span<std::byte> array : unserved) ReleasePages(array);
  arena_pin_ = device_.Pin(arena_memory_.bytes());
  return CheckDevice();
}

absl::Status Shard::CheckCanRun(const BlockMap& map, const Program& main, const Program& startup) {
  absl::string_view stem = main.header.blockmap_plan().program();
  int pserver = 0;
  if (!absl::ConsumePrefix(&stem, "pserver_") || !absl::SimpleAtoi(stem, &pserver) || pserver < 0 ||
      pserver >= std::ssize(map.pservers)) {
    return BadInput("the program is not one of this plan's pservers");
  }
  Scope scope;
  RETURN_IF_ERROR(Compile(map, PserverArenas(map)[pserver], main, 0, false, scope).status());
  std::set<std::string> missing;
  for (const Op& op : startup.top().ops) AddMissingOps(startup, op, missing);
  if (!missing.empty()) {
    const auto quote = [](std::string* text, const std::string& type) { *text += Quote(type); };
    return BadInput("the startup program has ops that a pserver cannot run: ",
                    absl::StrJoin(missing, ", ", quote));
  }
  for (const Op& op : startup.top().ops) RETURN_IF_ERROR(BindOp(startup, op, 0, scope).status());
  return absl::OkStatus();
}

absl::Status Shard::Allocate(const Program& main, bool shareable) {
  absl::flat_hash_map<absl::string_view, const OwnedBlock*> blocks;
  for (const OwnedBlock& owned : arena_.blocks) blocks[owned.block->name] = &owned;
  struct Place {
    const Var* var;
    const Mapping* memory;
    int64_t offset;
  };
  std::vector<Place> places;
  int64_t other_bytes = 0;
  for (const Var& var : main.top().vars) {
    if (!var.persistable() || !var.is_tensor()) continue;
    const std::optional<int64_t> elements = ElementCount(var.shape());
    if (!elements) return BadInput("the size of ", Quote(var.name), " is unknown");
    const int64_t bytes = *elements * DataTypeBytes(var.dtype());
    const auto block = blocks.extract(var.name);
    if (!block.empty() && block.mapped()->bytes() != bytes) {
      return BadInput("the program and the map differ on the size of ", Quote(var.name));
    }
    if (!block.empty() && block.mapped()->arena_offset != kNowhere) {
      places.push_back({&var, &arena_memory_, block.mapped()->arena_offset});
    } else {
      places.push_back({&var, &other_memory_, other_bytes});
      other_bytes += RoundUp(bytes, kCacheLineBytes);
    }
  }
  if (!blocks.empty()) return BadInput("the program lacks ", Quote(blocks.begin()->first));
  ASSIGN_OR_RETURN(arena_memory_,
                   shareable ? Mapping::Shareable(arena_.bytes) : Mapping::Private(arena_.bytes));
  ASSIGN_OR_RETURN(other_memory_, Mapping::Private(other_bytes));
  for (const Place& place : places) {
    scope_[place.var->name].Borrow(place.memory->data() + place.offset, place.var->dtype(),
                                   place.var->shape());
  }
  for (const OwnedBlock& owned : arena_.blocks)
    values_.push_back(scope_[owned.block->name].bytes());
  return absl::OkStatus();
}

void Shard::FindPieces() {
  absl::flat_hash_map<absl::string_view, std::vector<const OwnedBlock*>> blocks_of;
  for (const OwnedBlock& owned : arena_.blocks) blocks_of[owned.variable->name].push_back(&owned);
  for (const Persistable& each : map_.persistables) {
    std::vector<Piece>& pieces = pieces_.emplace_back();
    const auto add = [&](absl::string_view suffix, int64_t offset, int block) {
      const auto found = scope_.find(absl::StrCat(each.name, suffix));
      if (found != scope_.end()) pieces.push_back({offset, &found->second, block});
    };
    if (each.kind == PersistableClass::kReplicated) add("", 0, -1);
    const auto blocks = blocks_of.find(each.parameter.empty() ? each.name : each.parameter);
    if (blocks == blocks_of.end() || blocks->second.front()->variable->hashing) continue;
    for (const OwnedBlock* owned : blocks->second) {
      add(BlockSuffix(*owned->variable, *owned->block), owned->block->offset_elements,
          static_cast<int>(owned - arena_.blocks.data()));
    }
  }
}

absl::Status Shard::Initialize(const Program& startup, const TensorFile* initial_values) {
  // A separate scope frees the startup program's temporaries afterwards. It also reveals an op that
  // has reallocated one of our tensors instead of filling it.
  Scope scope;
  for (const auto& [name, tensor] : scope_) {
    if (!tensor.has_value()) continue;
    scope[name].Borrow(tensor.data<void>(), tensor.dtype(), tensor.shape());
  }
  for (const Op& op : startup.top().ops) {
    ASSIGN_OR_RETURN(const BoundOp bound, BindOp(startup, op, seed_, scope));
    RETURN_IF_ERROR(bound());
  }
  for (const auto& [name, tensor] : scope_) {
    if (tensor.has_value() &&
        (scope[name].dtype() != tensor.dtype() || scope[name].elements() != tensor.elements() ||
         scope[name].data<void>() != tensor.data<void>())) {
      return BadInput("the startup program gives ", Quote(name), " another type or size");
    }
  }
  if (initial_values == nullptr) return absl::OkStatus();
  for (HashedBlock* block : hashed_blocks_)
    RETURN_IF_ERROR(AssignInitialKeys(*initial_values, *block));
  for (const Holding& holding : Holdings()) {
    const auto found = initial_values->tensors().find(holding.persistable->name);
    if (found == initial_values->tensors().end()) continue;
    const size_t start = holding.offset_elements * holding.element_bytes;
    if (start + holding.values.size() > found->second.bytes.size()) {
      return BadInput("the initial values of ", Quote(found->first), " are too few");
    }
    CopyAndForget(found->second.bytes.subspan(start, holding.values.size()), holding.values.data());
    RETURN_IF_ERROR(CheckHasNoNan(found->first, holding.persistable->dtype, holding.values));
  }
  return absl::OkStatus();
}

void Shard::FindRates(const Program& main) {
  absl::flat_hash_map<absl::string_view, const Op*> writer;
  for (const OpBlock& block : main.blocks) {
    for (const Op& op : block.ops) {
      ForEachArg(op.outputs, [&](const std::string& name) { writer[name] = &op; });
    }
  }
  for (const std::string& rate : map_.learning_rates) {
    if (!scope_.contains(rate)) continue;
    if (rate == map_.learning_rates.front()) first_rate_ = &scope_[rate];
    // A parameter's own rate is the base rate times a factor. `count` guards against a cycle.
    absl::string_view base = rate;
    for (size_t count = 0; count < writer.size() && writer.contains(base) &&
                           IsOneOf(writer[base]->type, {"scale", "elementwise_mul"});
         ++count) {
      base = writer[base]->Input("X");
    }
    rate_is_settable_ &= !writer.contains(base);
    base_rates_.push_back(&scope_[base]);
  }
}

void Shard::SetRate(double rate) const {
  for (Tensor* base : base_rates_) base->set_scalar(rate);
}

double Shard::rate() const {
  return first_rate_ != nullptr ? first_rate_->scalar() : std::numeric_limits<double>::quiet_NaN();
}

absl::StatusOr<std::span<std::byte>> Shard::Range(int64_t persistable, int64_t offset_elements,
                                                  int64_t size_elements) const {
  if (persistable >= 0 && persistable < std::ssize(pieces_) && size_elements >= 0) {
    for (const Piece& piece : pieces_[persistable]) {
      if (offset_elements < piece.offset_elements) break;
      const int64_t start = offset_elements - piece.offset_elements;
      if (start >= piece.tensor->elements() || size_elements > piece.tensor->elements() - start) {
        continue;
      }
      const int64_t unit = DataTypeBytes(piece.tensor->dtype());
      return piece.tensor->bytes().subspan(start * unit, size_elements * unit);
    }
  }
  return BadInput("it asks for a range that this pserver does not hold");
}

}  // namespace blockmap::update

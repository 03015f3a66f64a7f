#include "runtime/update/compile.h"

#include <set>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "base/round_up.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/block_members.h"
#include "plan/op_traits.h"
#include "plan/plan.h"

namespace blockmap::update {
namespace {

using kernels::Opcode;

class Compiler final : public Lowering {
 public:
  Compiler(const PserverArena& arena, const Program& program, BlockMembers members, Scope& scope)
      : arena_(arena), program_(program), members_(std::move(members)), scope_(scope) {
    for (const Var& var : program.top().vars) declared_[var.name] = &var;
  }

  absl::StatusOr<Compiled> Run(uint64_t seed, bool allocate) {
    RETURN_IF_ERROR(CheckOpsAreKnown());
    RETURN_IF_ERROR(StartBlocks());
    result_.stages.emplace_back();
    result_.counters.resize(builders_.size());
    for (size_t index = 0; index < program_.top().ops.size(); ++index) {
      op_ = &program_.top().ops[index];
      block_ = members_.block_of_op[index];
      if (IsPserverTransfer(op())) {
        AddTransfer();
      } else if (block_ == kNoBlock) {
        RETURN_IF_ERROR(AddOpOnNumbers(seed));
      } else if (op().type == kReduceOp) {
        const Value x = Input("X");
        builder().Emit(stage(), op().GetBool("squared") ? Opcode::kSumOfSquares : Opcode::kSum, {x},
                       ReachOf(x), SumNamed(op().Output("Out")));
      } else {
        Lowerings().at(op().type)(*this);
        KeepInBounds();
        NoteCounters();
      }
      if (!refusal_.empty()) {
        const std::string place =
            block_ == kNoBlock ? "" : " on " + Quote(arena_.blocks[block_].variable->name);
        return BadInput("a pserver cannot run the op ", Quote(op().type), place, ": ", refusal_);
      }
    }
    RETURN_IF_ERROR(FinishBlocks(allocate));
    result_.sum_count = sum_count_;
    return std::move(result_);
  }

  const Op& op() const override { return *op_; }
  BlockBuilder& builder() override { return builders_[block_]; }
  void Refuse(const std::string& reason) override {
    if (refusal_.empty()) refusal_ = reason;
  }

  bool IsNumber(const std::string& name) const override {
    const auto found = declared_.find(name);
    return found != declared_.end() && !members_.block_of_variable.contains(name) &&
           found->second->is_tensor() && ElementCount(found->second->shape()) == 1;
  }

  Number NumberNamed(const std::string& name) override {
    if (IsNumber(name)) return {.tensor = &scope_[name]};
    Refuse(name.empty() ? "an input is missing" : absl::StrCat(Quote(name), " is not one number"));
    return {};
  }

  Value ValueNamed(const std::string& name) override {
    if (IsNumber(name)) {
      const Value spread = builder().Temporary(false);
      Emit(Opcode::kFill, {spread}, Reach::kAllRows,
           [number = NumberNamed(name)] { return Constants{number()}; });
      return spread;
    }
    if (const auto found = values_.find({block_, name}); found != values_.end())
      return found->second;
    const Var* var = DeclaredLikeBlock(name);
    if (var == nullptr) return BlockBuilder::gradient();
    const bool is_member = members_.block_of_variable.contains(name);
    if (is_member && !var->persistable()) Refuse(absl::StrCat(Quote(name), " has no value yet"));
    Tensor* tensor = &scope_[name];
    if (!is_member) read_late_.insert(name);
    if (!var->persistable()) tensor->Resize(var->dtype(), var->shape());
    const OwnedBlock& owned = arena_.blocks[block_];
    std::string whole(absl::StripSuffix(name, BlockSuffix(*owned.variable, *owned.block)));
    return values_[{block_, name}] = builder().Stored(
               std::move(whole), [tensor] { return tensor->data<void>(); }, !is_member);
  }

  void Assign(const std::string& name, Value value) override {
    const Var* var = DeclaredLikeBlock(name);
    if (var == nullptr) return;
    if (var->persistable()) {
      return Emit(Opcode::kCopy, {ValueNamed(name), value}, Reach::kAllRows, nullptr);
    }
    // A stored value may be overwritten before `name` is read.
    if (builder().is_stored(value)) {
      const Value copy = builder().Temporary(false);
      Emit(Opcode::kCopy, {copy, value}, Reach::kAllRows, nullptr);
      value = copy;
    }
    values_[{block_, name}] = value;
  }

  void Emit(Opcode opcode, std::initializer_list<Value> operands, Reach reach,
            Formula constants) override {
    const int instruction = builder().Emit(stage(), opcode, operands, reach);
    if (constants == nullptr) return;
    std::vector<Action>& actions = result_.stages.back().actions;
    pending_.push_back({stage(), actions.size(), block_, instruction});
    actions.push_back({.formula = std::move(constants)});
  }

 private:
  // An action whose instruction has no address yet.
  struct Pending {
    int stage;
    size_t action;
    int block;
    int instruction;
  };

  int stage() const { return static_cast<int>(result_.stages.size()) - 1; }

  absl::Status CheckOpsAreKnown() const {
    std::set<std::string> missing;
    for (size_t index = 0; index < program_.top().ops.size(); ++index) {
      const Op& op = program_.top().ops[index];
      if (IsPserverTransfer(op)) continue;
      if (members_.block_of_op[index] == kNoBlock) {
        AddMissingOps(program_, op, missing);
      } else if (op.type != kReduceOp && !Lowerings().contains(op.type)) {
        missing.insert(op.type);
      }
    }
    if (missing.empty()) return absl::OkStatus();
    const auto quote = [](std::string* text, const std::string& type) { *text += Quote(type); };
    return BadInput("the update has ops that a pserver cannot run: ",
                    absl::StrJoin(missing, ", ", quote));
  }

  absl::Status StartBlocks() {
    for (const OwnedBlock& owned : arena_.blocks) {
      const Variable& variable = *owned.variable;
      if (!variable.frozen() && !IsOneOf(variable.dtype, {"float32", "float64"})) {
        return BadInput("a pserver updates float32 and float64, but ", Quote(variable.name), " is ",
                        variable.dtype);
      }
      const std::string name = absl::StrCat(variable.gradient, BlockSuffix(variable, *owned.block));
      const auto gradient = declared_.find(name);
      values_[{static_cast<int>(builders_.size()), name}] = BlockBuilder::gradient();
      builders_.emplace_back(variable.dtype == "float64", owned.row_elements, variable.push_rows,
                             gradient != declared_.end() && gradient->second->is_sparse());
    }
    return absl::OkStatus();
  }

  const Var* DeclaredLikeBlock(const std::string& name) {
    const auto found = declared_.find(name);
    if (found == declared_.end() || !found->second->is_tensor()) {
      Refuse(name.empty() ? "a slot is empty" : absl::StrCat(Quote(name), " is not a tensor"));
      return nullptr;
    }
    const Var& var = *found->second;
    const OwnedBlock& owned = arena_.blocks[block_];
    // Paddle declares the temporaries of selected rows with any number of rows.
    const bool is_temporary = !var.persistable() && members_.block_of_variable.contains(name);
    if (DataTypeName(var.dtype()) != owned.variable->dtype ||
        (!is_temporary && ElementCount(var.shape()) != owned.block->size_elements)) {
      Refuse(absl::StrCat(Quote(name), " differs from it in type or size"));
      return nullptr;
    }
    return &var;
  }

  void KeepInBounds() {
    if (op().FindAttr(kLowAttribute) == nullptr) return;
    const Value table = Input("Param");
    Emit(Opcode::kClip, {table, table}, Reach::kSentRows,
         [low = op().GetFloat(kLowAttribute), high = op().GetFloat(kHighAttribute)] {
           return Constants{low, high};
         });
  }

  void NoteCounters() {
    if (op().GetBool("use_global_beta_pow")) return;
    for (const char* slot : {"Beta1Pow", "Beta2Pow", "Counter"}) {
      const std::string& name = op().Input(slot);
      if (IsNumber(name) && declared_[name]->persistable()) {
        result_.counters[block_].push_back(&scope_[name]);
      }
    }
  }

  int SumNamed(const std::string& name) {
    std::vector<Total::Part>& parts = sums_[name];
    const Block* const block = arena_.blocks[block_].block;
    for (Total::Part& part : parts) {
      const Block*& first = part.first_block;
      if (first->pserver != block->pserver || first->replicas != block->replicas) continue;
      if (block->id < first->id) first = block;
      return part.sum;
    }
    parts.push_back({block, sum_count_});
    return sum_count_++;
  }

  Tensor* NumberFromOutside(const std::string& name) {
    if (NumberNamed(name).tensor == nullptr) return nullptr;
    scope_[name].Resize(declared_[name]->dtype(), declared_[name]->shape());
    return &scope_[name];
  }

  void AddTransfer() {
    const std::span<const std::string> names = op().Outputs("Out");
    if (op().type == kReceiveScalarsOp) {
      for (const std::string& name : names) NumberFromOutside(name);
      result_.received_scalars.assign(names.begin(), names.end());
    } else if (op().type == kTotalsOp) {
      const std::vector<int64_t> ids = op().GetInts("ids");
      if (ids.size() != names.size()) return Refuse("its ids do not match its outputs");
      Stage& ended = result_.stages.back();
      ended.number = op().GetInt("stage");
      ended.participants = static_cast<int>(op().GetInt("participants"));
      for (size_t i = 0; i < ids.size(); ++i) {
        ended.totals.push_back({ids[i], sums_[names[i]], NumberFromOutside(names[i])});
      }
      result_.stages.emplace_back();
    }
  }

  absl::Status AddOpOnNumbers(uint64_t seed) {
    ForEachArg(op().outputs, [&](const std::string& name) {
      if (read_late_.contains(name)) Refuse(absl::StrCat("an update still needs ", Quote(name)));
    });
    Op plain = op();
    std::erase_if(plain.inputs, [](const Slot& slot) { return slot.name == "SkipUpdate"; });
    ASSIGN_OR_RETURN(BoundOp bound, BindOp(program_, plain, seed, scope_));
    if (!op().Input("SkipUpdate").empty()) {
      bound = [run = std::move(bound), skips = Scalar("SkipUpdate")] {
        return skips() != 0 ? absl::OkStatus() : run();
      };
    }
    result_.stages.back().actions.push_back({.op = std::move(bound)});
    return absl::OkStatus();
  }

  absl::Status FinishBlocks(bool allocate) {
    const auto room = [&](size_t block) {
      return RoundUp(arena_.blocks[block].bytes(), kCacheLineBytes);
    };
    int64_t bytes = 0;
    for (size_t block = 0; block < builders_.size(); ++block) {
      bytes += builders_[block].CountSpills() * room(block);
    }
    ASSIGN_OR_RETURN(result_.spills, Mapping::Private(allocate ? bytes : 0));
    std::byte* next = result_.spills.data();
    result_.passes.resize(builders_.size());
    for (size_t block = 0; block < builders_.size(); ++block) {
      const auto next_spill = [&] {
        return std::exchange(next, next + (allocate ? room(block) : 0));
      };
      RETURN_IF_ERROR(InContext(Quote(arena_.blocks[block].variable->name),
                                builders_[block].Finish(next_spill, result_.passes[block])));
      const Variable& variable = *arena_.blocks[block].variable;
      const std::vector<BlockPass>& passes = result_.passes[block];
      if (variable.hashing && !passes.empty() &&
          passes.front().kernel.domain != kernels::Domain::kTouchedRows) {
        return BadInput("the update of the hashed table ", Quote(variable.name),
                        " would touch every key in every step");
      }
    }
    for (const Pending& each : pending_) {
      result_.stages[each.stage].actions[each.action].constants =
          builders_[each.block].constants(each.instruction);
    }
    return absl::OkStatus();
  }

  const PserverArena& arena_;
  const Program& program_;
  const BlockMembers members_;
  Scope& scope_;
  absl::flat_hash_map<absl::string_view, const Var*> declared_;
  std::vector<BlockBuilder> builders_;
  absl::flat_hash_map<std::pair<int, std::string>, Value> values_;
  absl::flat_hash_map<std::string, std::vector<Total::Part>> sums_;
  int sum_count_ = 0;
  // Arrays that the executor writes and kernels read, which is after all of a stage's actions.
  absl::flat_hash_set<std::string> read_late_;
  std::vector<Pending> pending_;
  Compiled result_;

  const Op* op_ = nullptr;
  int block_ = kNoBlock;
  std::string refusal_;
};

}  // namespace

const LoweringTable& Lowerings() {
  static const LoweringTable kTable = [] {
    LoweringTable table;
    AddElementOps(table);
    AddOptimizers(table);
    return table;
  }();
  return kTable;
}

absl::StatusOr<Compiled> Compile(const BlockMap& map, const PserverArena& arena,
                                 const Program& program, uint64_t seed, bool allocate,
                                 Scope& scope) {
  std::vector<BlockOfVariable> owned;
  for (const OwnedBlock& each : arena.blocks) owned.push_back({each.variable, each.block});
  ASSIGN_OR_RETURN(BlockMembers members, FindBlockMembers(map, owned, program));
  return Compiler(arena, program, std::move(members), scope).Run(seed, allocate);
}

}  // namespace blockmap::update

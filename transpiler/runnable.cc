#include "transpiler/runnable.h"

#include <set>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/block_members.h"
#include "plan/op_traits.h"
#include "plan/program/dataflow.h"
#include "plan/pserver_ops.h"

namespace blockmap {
namespace {

constexpr absl::string_view kOtherUpdate =
    "; leave it out, or train in dynamic mode, where trainers run what pservers cannot";

void AddMissing(const Program& program, const Op& op, const OpTypes& known,
                std::set<std::string>& missing) {
  ForEachOpWithin(program, op, [&](const Op& each) {
    if (!known.contains(each.type)) missing.insert(Quote(each.type));
  });
}

absl::Status CheckType(const Variable& variable) {
  if (variable.frozen() || IsOneOf(variable.dtype, {"float32", "float64"})) return absl::OkStatus();
  return BadInput("pservers update float32 and float64, but ", Quote(variable.name), " is ",
                  variable.dtype, "; give the optimizer multi_precision=True, so that it keeps a ",
                  "float32 copy");
}

using Declarations = absl::flat_hash_map<absl::string_view, const Var*>;

absl::Status CheckOnBlock(const Op& op, const Declarations& declared, const BlockMembers& members,
                          BlockOfVariable place) {
  if (op.GetFloat("rescale_grad", 1) != 1) {
    return BadInput("op ", Quote(op.type),
                    " has a rescale_grad, which Paddle applies on a GPU and ",
                    "ignores on a CPU; leave it at 1, and scale the loss");
  }
  absl::Status status;
  const auto check = [&](const std::string& name) {
    const auto found = declared.find(name);
    if (found == declared.end() || !found->second->is_tensor()) return;
    const Var& var = *found->second;
    const std::optional<int64_t> size = ElementCount(var.shape());
    const bool has_its_type = var.dtype() == DataTypeNamed(place.variable->dtype);
    if (has_its_type && size == place.block->size_elements) return;
    // Paddle declares the temporaries of selected rows with any number of rows.
    if (members.block_of_variable.contains(name) ? has_its_type && !var.persistable() : size == 1) {
      return;
    }
    status.Update(BadInput("pservers cannot run op ", Quote(op.type), " on ",
                           Quote(place.variable->name), ", from which ", Quote(name),
                           " differs in type or size", kOtherUpdate));
  };
  ForEachArg(op.inputs, check);
  ForEachArg(op.outputs, check);
  return status;
}

absl::Status CheckUpdate(const BlockMap& map, std::span<const BlockOfVariable> blocks,
                         const Program& main) {
  const absl::StatusOr<BlockMembers> members = FindBlockMembers(map, blocks, main);
  if (!members.ok()) return BadInput(members.status().message(), kOtherUpdate);
  Declarations declared(main.top().vars.size());
  for (const Var& var : main.top().vars) declared[var.name] = &var;
  std::set<std::string> missing;
  absl::Status on_blocks;
  for (size_t index = 0; index < main.top().ops.size(); ++index) {
    const Op& op = main.top().ops[index];
    const int block = members->block_of_op[index];
    if (IsPserverTransfer(op) || op.type == kReduceOp) continue;
    AddMissing(main, op, block == kNoBlock ? OpsOnWholeTensors() : OpsOnBlocks(), missing);
    if (block != kNoBlock) on_blocks.Update(CheckOnBlock(op, declared, *members, blocks[block]));
  }
  if (missing.empty()) return on_blocks;
  return BadInput("the update has ops that pservers cannot run: ", absl::StrJoin(missing, ", "),
                  kOtherUpdate);
}

absl::Status CheckStartup(const Program& startup) {
  std::set<std::string> missing;
  for (const Op& op : startup.top().ops) AddMissing(startup, op, OpsOnWholeTensors(), missing);
  if (missing.empty()) return absl::OkStatus();
  return BadInput("the startup program has ops that pservers cannot run: ",
                  absl::StrJoin(missing, ", "), "; use another initializer, or run the startup ",
                  "program before you make a DistributedExecutor");
}

}  // namespace

absl::Status CheckPserversCanRun(const Plan& plan) {
  if (plan.map.target != Target::kNative) return absl::OkStatus();
  std::vector<std::vector<BlockOfVariable>> blocks(plan.pservers.size());
  for (const Variable& variable : plan.map.variables) {
    RETURN_IF_ERROR(CheckType(variable));
    for (const Block& block : variable.blocks) {
      ForEachOwner(block, [&](int owner) { blocks[owner].push_back({&variable, &block}); });
    }
  }
  for (size_t index = 0; index < blocks.size(); ++index) {
    RETURN_IF_ERROR(CheckUpdate(plan.map, blocks[index], plan.pservers[index].main));
    RETURN_IF_ERROR(CheckStartup(plan.pservers[index].startup));
  }
  return absl::OkStatus();
}

}  // namespace blockmap

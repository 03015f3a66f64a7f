#include <limits>

#include "base/status.h"
#include "base/text.h"
#include "plan/codec/codec.h"
#include "transpiler/fluid/emit.h"
#include "transpiler/fluid/target.h"

namespace blockmap::fluid {
namespace {

constexpr int64_t kMaxPlanItems = 5'000'000;
constexpr int64_t kMaxPlanBytes = int64_t{4} << 30;
constexpr int64_t kMaxMessageBytes = std::numeric_limits<int32_t>::max() - (1 << 20);
// A block's gradient and value are declared, moved and merged on both sides.
constexpr int64_t kItemsPerBlock = 8;

// What the plan grows by with each trainer, which has programs of its own and, in async mode, its
// own copy of every update.
struct Growth {
  int64_t items = 0;
  int64_t bytes = 0;

  void Add(const Program& program) {
    for (const OpBlock& block : program.blocks) {
      items += kItemsPerBlock + std::ssize(block.ops) + std::ssize(block.vars);
    }
    bytes += std::ssize(SerializeProgram(program));
  }
};

absl::Status CheckPlanSize(const Model& model, const std::vector<PserverShare>& shares) {
  Growth growth;
  growth.Add(model.trainer);
  growth.Add(model.trainer_startup);
  for (const PserverShare& share : shares) {
    if (model.map.mode == Mode::kAsync && !share.origins.empty()) growth.Add(share.programs.main);
  }
  for (const Variable& variable : model.map.variables) {
    growth.items += kItemsPerBlock * std::ssize(variable.blocks);
  }
  const int64_t most =
      std::max<int64_t>(1, std::min(kMaxPlanItems / growth.items, kMaxPlanBytes / growth.bytes));
  if (model.map.trainers <= most) return absl::OkStatus();
  return BadInput("for Paddle 1.8.5 each trainer has its own programs, here of about ",
                  growth.items, " ops and variables and ", BytesText(growth.bytes), ", and ",
                  model.map.trainers, " trainers would pass the limit of ", kMaxPlanItems, " or ",
                  BytesText(kMaxPlanBytes), " for a plan; use at most ", Counted(most, "trainer"),
                  ", or --target native, whose trainers share one program");
}

absl::Status CheckMessageSizes(const BlockMap& map) {
  for (const Variable& variable : map.variables) {
    for (const Block& block : variable.blocks) {
      const int64_t bytes = block.size_elements * variable.element_bytes();
      if (variable.pull_rows || bytes <= kMaxMessageBytes) continue;
      return BadInput("block ", Quote(block.name), " has ", BytesText(bytes),
                      ", and Paddle 1.8.5 sends a block as one message of under 2 GiB; use ",
                      variable.whole_reason.empty() ? "more pservers or " : "", "--target native");
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Lower(const NameMaker& names, const Slicing& slicing, std::vector<PserverShare> shares,
                   Model& model, Plan& plan) {
  RETURN_IF_ERROR(CheckMessageSizes(model.map));
  RETURN_IF_ERROR(CheckPlanSize(model, shares));
  const Wiring wiring(names, model, shares);
  SettleInitializers(model.map, model.trainer_startup, shares);

  std::vector<std::vector<Owned>> owned(shares.size());
  for (size_t index = 0; index < model.map.variables.size(); ++index) {
    const Variable& variable = model.map.variables[index];
    if (variable.frozen()) continue;
    for (const Block& block : variable.blocks) {
      owned[block.pserver].push_back({&variable, &block, slicing.constraints[index].group});
    }
  }
  for (int j = 0; j < std::ssize(shares); ++j) {
    Step update{std::move(shares[j].programs.main)};
    for (const int origin : shares[j].origins) {
      const int parameter = slicing.update.op_parameter[origin];
      const bool replicated = parameter == SlicedProgram::kReplicated;
      update.lanes.push_back(replicated ? parameter : slicing.constraints[parameter].group);
    }
    plan.pservers.push_back(
        {MakePserver(wiring, j, owned[j], update), std::move(shares[j].programs.startup)});
  }

  LookUpRemotely(wiring, model);
  plan.trainers = MakeTrainers(wiring, model);
  return absl::OkStatus();
}

}  // namespace blockmap::fluid

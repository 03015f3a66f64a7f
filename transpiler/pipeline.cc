#include "transpiler/pipeline.h"

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/endpoints.h"
#include "plan/op_traits.h"
#include "plan/outside_rate.h"
#include "transpiler/analysis/stages.h"
#include "transpiler/analysis/warnings.h"
#include "transpiler/fluid/target.h"
#include "transpiler/passes/dumps.h"
#include "transpiler/passes/passes.h"
#include "transpiler/pir/roles.h"
#include "transpiler/pir/update.h"
#include "transpiler/planning/layout.h"
#include "transpiler/simplify/simplify.h"
#include "transpiler/tables/config.h"
#include "transpiler/tables/configure.h"
#include "transpiler/verify/verify.h"

namespace blockmap {
namespace {

absl::Status CheckOptions(const TranspileOptions& options) {
  if (options.trainers < 1 || options.trainers > kMaxTrainers) {
    return BadInput("the number of trainers must be from 1 to ", kMaxTrainers);
  }
  if (options.min_block_elements < 1) return BadInput("--min-block-size must be at least 1");
  if (options.pserver_memory_bytes.value_or(1) < 1) {
    return BadInput("--pserver-memory must be at least 1 byte");
  }
  if (!IsOneOf(options.transit_dtype, {"", "bfloat16", "float16"})) {
    return BadInput("--transit-dtype must be bfloat16 or float16");
  }
  if (!options.transit_dtype.empty() && options.target != Target::kNative) {
    return BadInput("stock Paddle 1.8 cannot round rows in transit; leave out --transit-dtype");
  }
  return absl::OkStatus();
}

absl::Status CheckReplicas(const TranspileOptions& options, int64_t pservers) {
  if (options.replicas < 1) return BadInput("--replicas must be at least 1");
  if (options.replicas == 1) return absl::OkStatus();
  if (options.mode == Mode::kAsync) {
    return BadInput("--replicas needs sync mode, in which all owners of a block apply the same ",
                    "steps; leave out --replicas or --mode async");
  }
  if (options.target != Target::kNative) {
    return BadInput("stock Paddle 1.8 keeps no replicas; leave out --replicas or --target");
  }
  if (options.replicas > pservers) {
    return BadInput("--replicas ", options.replicas, " gives each block ", options.replicas,
                    " owners, which is too many for ", Counted(pservers, "pserver"),
                    "; use more pservers or fewer replicas");
  }
  return absl::OkStatus();
}

void SetTransitType(const std::string& dtype, BlockMap& map) {
  bool is_used = dtype.empty();
  for (Variable& variable : map.variables) {
    if (variable.dtype != "float32" || !(variable.push_rows || variable.pull_rows)) continue;
    variable.transit_dtype = dtype;
    is_used = true;
  }
  if (is_used) return;
  map.warnings.emplace_back(
      "--transit-dtype changes nothing, since no float32 table travels by rows");
}

absl::Status CheckFormats(const Program& main, const Program& startup,
                          const TranspileOptions& options) {
  if ((main.pir == nullptr) != (startup.pir == nullptr)) {
    return BadInput("the ", main.pir == nullptr ? "startup" : "main", " program is PIR and the ",
                    "other is a ProgramDesc; give two programs that were built together");
  }
  if (main.pir != nullptr && options.target != Target::kNative) {
    return BadInput("stock Paddle 1.8 cannot run a PIR program; leave out --target");
  }
  return absl::OkStatus();
}

absl::Status ConvertOnTrainers(std::optional<Op> unscale, const NameMaker& names, Model& model) {
  if (unscale) RETURN_IF_ERROR(CheckAllGradientsAreScaled(*unscale, model));
  RETURN_IF_ERROR(ServeMasterWeights(names, model));
  if (unscale) InsertUnscaling(*std::move(unscale), model);
  return absl::OkStatus();
}

// Afterwards the update can be cut wherever its maths allows. None of this depends on the layout.
void RestateUpdate(const NameMaker& names, Model& model, Dumps& dumps) {
  StateOptimizerMaths(IsFromPaddle2OrLater(model.trainer), model.update);
  StateLossMaths(model.trainer);
  dumps.After("state-optimizer-maths", model);
  // After the beta powers have left LAMB, so that neither of its halves writes them.
  ExposeReductions(model.map, names, model.update);
  dumps.After("expose-reductions", model);
  if (model.map.mode == Mode::kAsync) {
    ReduceGradientsOnTrainer(names, model);
    dumps.After("reduce-gradients-on-trainer", model);
  }
}

// Fills in the map's layout, and returns each pserver's share of the update.
absl::StatusOr<std::vector<PserverShare>> Distribute(const TranspileOptions& options,
                                                     Precedent precedent, const NameMaker& names,
                                                     const Slicing& slicing,
                                                     const std::vector<int>& stages, Model& model,
                                                     Dumps& dumps) {
  RETURN_IF_ERROR(LayOut(slicing, stages, options, precedent, names, model.map));
  std::vector<PserverShare> shares = DistributeUpdate(slicing, model.map);
  model.map.persistables = ClassifyPersistables(model, slicing, shares);
  dumps.After("lay-out", model.map);
  return shares;
}

absl::StatusOr<std::vector<ProgramPair>> MakePservers(const TranspileOptions& options,
                                                      Precedent precedent, const NameMaker& names,
                                                      Model& model, Dumps& dumps) {
  const Slicing slicing = SliceModel(model, /*exchanges_totals=*/options.mode == Mode::kSync);
  const std::vector<int> stages = AssignStages(model.update, slicing.update.flow);
  ASSIGN_OR_RETURN(std::vector<PserverShare> shares,
                   Distribute(options, precedent, names, slicing, stages, model, dumps));
  return ConnectPservers(model, slicing.update, stages, std::move(shares));
}

ProgramPair MakeTrainer(const NameMaker& names, Model& model, Dumps& dumps) {
  if (model.map.mode == Mode::kSync && !model.loss_weighing.empty()) {
    WeighLoss(names, model);
    dumps.After("weigh-loss", model.trainer, model.trainer_startup);
  }
  // Early, while `ops_before_update` still counts the ops as the model has them.
  InsertPulls(model);
  dumps.After("insert-pulls", model.trainer, model.trainer_startup);
  CompactTables(names, model);
  dumps.After("compact-tables", model.trainer, model.trainer_startup);
  // Last, since a push must follow every reader that the passes above add or move.
  InsertPushes(names, model);
  dumps.After("insert-pushes", model.trainer, model.trainer_startup);
  return {std::move(model.trainer), std::move(model.trainer_startup)};
}

void NoteOutsideRate(const std::string& rate, Program& trainer) {
  for (Op& op : trainer.top().ops) {
    if (!IsOneOf(op.type, {kPushOp, kPushRowsOp})) continue;
    return op.SetAttr(StringAttr(kOutsideRateAttribute, rate));
  }
}

absl::Status MakeNativePrograms(const TranspileOptions& options, Precedent precedent,
                                const NameMaker& names, Model& model, Dumps& dumps, Plan& plan) {
  const std::string outside_rate = RateThatTrainersMustSet(model);
  RestateUpdate(names, model, dumps);
  ASSIGN_OR_RETURN(plan.pservers, MakePservers(options, precedent, names, model, dumps));
  plan.trainers.push_back(MakeTrainer(names, model, dumps));
  if (!outside_rate.empty()) NoteOutsideRate(outside_rate, plan.trainers.back().main);
  return absl::OkStatus();
}

// The update is not restated, since stock Paddle runs only its own ops.
absl::Status MakeFluidPrograms(const TranspileOptions& options, const NameMaker& names,
                               Model& model, Dumps& dumps, Plan& plan) {
  RETURN_IF_ERROR(fluid::CheckCompatible(model));
  if (!model.loss_weighing.empty() && options.mode == Mode::kSync && options.trainers > 1) {
    return BadInput("the loss ", Quote(model.map.loss), " is no plain mean or sum, and stock ",
                    "Paddle's trainers cannot share its counts; leave out --target, or say how ",
                    "their gradients combine with --loss-reduction");
  }
  Slicing slicing = SliceModel(model, /*exchanges_totals=*/false);
  RETURN_IF_ERROR(fluid::RestrictTables(model, slicing.constraints));
  const std::vector<int> stages = AssignStages(model.update, slicing.update.flow);
  ASSIGN_OR_RETURN(std::vector<PserverShare> shares,
                   Distribute(options, Precedent(), names, slicing, stages, model, dumps));
  return fluid::Lower(names, slicing, std::move(shares), model, plan);
}

}  // namespace

absl::StatusOr<Plan> MakePlan(Program main, Program startup, const TranspileOptions& options) {
  PlanInputs inputs;
  ASSIGN_OR_RETURN(inputs.table_config, ReadTableConfigText(options.table_config));
  return MakePlan(std::move(main), std::move(startup), options, inputs);
}

absl::StatusOr<Plan> MakePlan(Program main, Program startup, const TranspileOptions& options,
                              const PlanInputs& inputs) {
  RETURN_IF_ERROR(CheckOptions(options));
  ASSIGN_OR_RETURN(std::vector<std::string> endpoints,
                   inputs.pservers.empty() ? ParseEndpoints(options.pservers) : inputs.pservers);
  RETURN_IF_ERROR(CheckReplicas(options, std::ssize(endpoints)));
  RETURN_IF_ERROR(CheckFormats(main, startup, options));
  const bool is_pir = main.pir != nullptr;
  if (is_pir) MarkBackwardPass(main);
  Dumps dumps(options.dump_dir);
  dumps.After("read", main, startup);
  RETURN_IF_ERROR(dumps.status());

  const NameMaker names(main, startup);
  SeparateRnnWeights(startup);
  DetachDataNormStatistics(names, main);
  // Stock Paddle runs these as they are.
  const bool is_native = options.target == Target::kNative;
  std::optional<Op> unscale;
  bool has_asgd = false;
  if (is_native) {
    SplitMergedOptimizers(main);
    unscale = TakeOutLossScaling(main);
    has_asgd = RestateAsgd(main);
    FlattenConditionalUpdates(names, main);
  }
  ASSIGN_OR_RETURN(const TableRules rules,
                   ConfigureTables(options, inputs.table_config, names, main, startup));
  ASSIGN_OR_RETURN(Model model,
                   BuildModel(std::move(main), std::move(startup), options.loss_reduction));
  RETURN_IF_ERROR(CheckBatchCanBeShared(model, options));
  if (has_asgd) {
    model.map.warnings.emplace_back(
        "in a static program Paddle's ASGD never advances its counter, and so is SGD whatever its "
        "batch_num; pservers run SGD, and neither read nor write ASGD's state");
  }
  ApplyTableRules(rules, model);
  if (is_pir) {
    RETURN_IF_ERROR(CheckUpdateIsRaised(model));
    DeclareRowGradients(model);
  }
  SetTransitType(options.transit_dtype, model.map);
  model.map.target = options.target;
  model.map.mode = options.mode;
  model.map.policy = options.policy;
  model.map.trainers = options.trainers;
  model.map.replicas = options.replicas;
  model.map.pservers = std::move(endpoints);
  if (is_native) RETURN_IF_ERROR(ConvertOnTrainers(std::move(unscale), names, model));
  dumps.After("split-step", model);

  Plan plan;
  RETURN_IF_ERROR(is_native
                      ? MakeNativePrograms(options, inputs.precedent, names, model, dumps, plan)
                      : MakeFluidPrograms(options, names, model, dumps, plan));
  plan.map = std::move(model.map);
  StampPlan(plan);
  dumps.After("plan", plan);
  RETURN_IF_ERROR(dumps.status());
  return plan;
}

absl::Status CheckOwnPlan(const Plan& plan) {
  const std::vector<std::string> faults = Verify(plan);
  if (faults.empty()) return absl::OkStatus();
  return absl::InternalError(absl::StrCat(
      "the plan failed verification and was not written. Unless the program was edited by hand "
      "this is a fault in blockmap; --dump-dir shows each pass.\n  ",
      absl::StrJoin(faults, "\n  ")));
}

}  // namespace blockmap

#include "transpiler/replan.h"

#include <utility>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/codec/codec.h"
#include "plan/endpoints.h"
#include "plan/source.h"
#include "transpiler/pipeline.h"
#include "transpiler/runnable.h"
#include "transpiler/verify/map_index.h"
#include "transpiler/verify/verify.h"

namespace blockmap {
namespace {

absl::StatusOr<Plan> PlanFromSource(const std::string& bytes, Precedent precedent,
                                    const Replanning& wanted) {
  ASSIGN_OR_RETURN(PlanSource source, ParseSource(bytes));
  ASSIGN_OR_RETURN(Program main, ParseProgram(std::exchange(source.main_program, {})));
  ASSIGN_OR_RETURN(Program startup, ParseProgram(std::exchange(source.startup_program, {})));
  // The policy is always the balanced one, since round-robin could keep no block in its place.
  const TranspileOptions options = {.trainers = precedent.map->trainers,
                                    .mode = source.mode,
                                    .min_block_elements = source.min_block_elements,
                                    .pserver_memory_bytes = wanted.pserver_memory_bytes,
                                    .loss_reduction = source.loss_reduction,
                                    .hashed = std::move(source.hashed),
                                    .profile = wanted.profile,
                                    .transit_dtype = std::move(source.transit_dtype),
                                    .replicas = precedent.map->replicas};
  ASSIGN_OR_RETURN(Plan plan,
                   MakePlan(std::move(main), std::move(startup), options,
                            {wanted.pservers, std::move(source.table_config), precedent}));
  if (plan.map.model_fingerprint != precedent.map->model_fingerprint) {
    return BadInput("the map is of model ", QuoteIfOdd(precedent.map->model_fingerprint),
                    ", but the plan's source is of model ", plan.map.model_fingerprint);
  }
  RETURN_IF_ERROR(CheckPserversCanRun(plan));
  plan.source = bytes;
  return plan;
}

absl::Status UnsoundMap(const std::vector<std::string>& faults) {
  if (faults.empty()) return absl::OkStatus();
  return BadInput("no plan can have this map: ", faults.front());
}

}  // namespace

absl::StatusOr<Plan> Replan(const std::string& source, const BlockMap& current,
                            const Replanning& wanted) {
  if (wanted.pservers.empty()) return BadInput("a job needs at least 1 pserver");
  // The last comma keeps a lone endpoint from passing for a count.
  RETURN_IF_ERROR(ParseEndpoints(absl::StrJoin(wanted.pservers, ",") + ",").status());
  ASSIGN_OR_RETURN(Plan plan, PlanFromSource(source, {.map = &current}, wanted));
  RETURN_IF_ERROR(CheckOwnPlan(plan));
  return plan;
}

absl::StatusOr<Plan> RebuildPlan(const std::string& source, const BlockMap& map) {
  // The passes rely on blocks that tile their variables and on owners that exist.
  verify::Faults faults;
  verify::VerifyMap(map, faults);
  RETURN_IF_ERROR(UnsoundMap(std::move(faults).Take()));
  ASSIGN_OR_RETURN(Plan plan, PlanFromSource(source, {.map = &map, .is_final = true},
                                             {.pservers = map.pservers}));
  if (plan.map.fingerprint != map.fingerprint) {
    return BadInput("the map is of plan ", QuoteIfOdd(map.fingerprint),
                    ", but its blocks and the plan's source give plan ", plan.map.fingerprint);
  }
  // Its policy, warnings and traffic cannot be told from the source.
  plan.map = map;
  RETURN_IF_ERROR(UnsoundMap(Verify(plan)));
  return plan;
}

}  // namespace blockmap

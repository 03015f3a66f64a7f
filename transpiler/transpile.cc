#include "transpiler/transpile.h"

#include <functional>
#include <future>

#include "base/log.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/codec/codec.h"
#include "plan/figures.h"
#include "plan/folder.h"
#include "plan/log_line.h"
#include "plan/source.h"
#include "transpiler/analysis/input_checks.h"
#include "transpiler/pipeline.h"
#include "transpiler/runnable.h"
#include "transpiler/staged_dumps.h"
#include "transpiler/tables/config.h"

namespace blockmap {
namespace {

void LogMap(const BlockMap& map) {
  constexpr absl::string_view kRole = "transpile";
  for (const std::string& warning : map.warnings) LogWarning(kRole, warning);
  const std::vector<int> idle = BalanceOf(map).idle;
  if (!idle.empty()) Log(kRole, "idle pservers, which own no block: " + IndexRanges(idle));
  LogBlockMap(kRole, map);
}

// Only native plans can be laid out anew while they run.
std::string SourceOf(std::string main, std::string startup, const std::string& table_config,
                     const TranspileOptions& options) {
  if (options.target != Target::kNative) return "";
  return SerializeSource({.main_program = std::move(main),
                          .startup_program = std::move(startup),
                          .table_config = table_config,
                          .hashed = options.hashed,
                          .transit_dtype = options.transit_dtype,
                          .min_block_elements = options.min_block_elements,
                          .mode = options.mode,
                          .loss_reduction = options.loss_reduction});
}

// The two take about as long, so they run side by side. Writing changes only the map's list of
// files, which the verifier does not read.
absl::Status VerifyAndWrite(Plan& plan, const std::filesystem::path& out) {
  const std::shared_future<absl::Status> verdict = std::async(CheckOwnPlan, std::cref(plan));
  const auto is_good = [&] {
    const absl::Status can_run = CheckPserversCanRun(plan);
    return can_run.ok() ? verdict.get() : can_run;
  };
  return WritePlanIf(is_good, plan, out);
}

}  // namespace

absl::StatusOr<Plan> TranspileToPlan(const std::filesystem::path& main_program,
                                     const std::filesystem::path& startup_program,
                                     const TranspileOptions& options,
                                     const std::filesystem::path& out) {
  ASSIGN_OR_RETURN(ProgramWithBytes main, ReadProgramWithBytes(main_program));
  if (startup_program.empty()) {
    // An inference model has no startup program, and asking for one would mislead.
    RETURN_IF_ERROR(CheckIsTrainingProgram(main.program, nullptr));
    return BadInput(
        "no startup program was given; save default_startup_program() beside the main program and "
        "pass it as --startup");
  }
  ASSIGN_OR_RETURN(ProgramWithBytes startup, ReadProgramWithBytes(startup_program));
  PlanInputs inputs;
  ASSIGN_OR_RETURN(inputs.table_config, ReadTableConfigText(options.table_config));
  std::string source =
      SourceOf(std::move(main.bytes), std::move(startup.bytes), inputs.table_config, options);
  Plan plan;
  RETURN_IF_ERROR(WithStagedDumps(options, [&](const TranspileOptions& staged) -> absl::Status {
    ASSIGN_OR_RETURN(plan,
                     MakePlan(std::move(main.program), std::move(startup.program), staged, inputs));
    plan.source = std::move(source);
    return VerifyAndWrite(plan, out);
  }));
  LogMap(plan.map);
  return plan;
}

absl::StatusOr<BlockMap> Transpile(const std::filesystem::path& main_program,
                                   const std::filesystem::path& startup_program,
                                   const TranspileOptions& options,
                                   const std::filesystem::path& out) {
  ASSIGN_OR_RETURN(Plan plan, TranspileToPlan(main_program, startup_program, options, out));
  return std::move(plan.map);
}

}  // namespace blockmap

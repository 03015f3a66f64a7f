#include "transpiler/transpile.h"

#include <functional>
#include <future>

#include "base/log.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/codec/codec.h"
#include "plan/folder.h"
#include "plan/log_line.h"
#include "transpiler/analysis/input_checks.h"
#include "transpiler/pipeline.h"
#include "transpiler/runnable.h"
#include "transpiler/staged_dumps.h"

namespace blockmap {
namespace {

void LogMap(const BlockMap& map) {
  constexpr absl::string_view kRole = "transpile";
  for (const std::string& warning : map.warnings) LogWarning(kRole, warning);
  const std::vector<int64_t> loads = map.PserverElements();
  std::vector<int> idle;
  for (int j = 0; j < std::ssize(loads); ++j) {
    if (loads[j] == 0) idle.push_back(j);
  }
  if (!idle.empty()) Log(kRole, "idle pservers, which own no block: " + IndexRanges(idle));
  LogBlockMap(kRole, map);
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
  ASSIGN_OR_RETURN(Program main, ReadProgram(main_program));
  if (startup_program.empty()) {
    // An inference model has no startup program, and asking for one would mislead.
    RETURN_IF_ERROR(CheckIsTrainingProgram(main, nullptr));
    return BadInput(
        "no startup program was given; save default_startup_program() beside the main program and "
        "pass it as --startup");
  }
  ASSIGN_OR_RETURN(Program startup, ReadProgram(startup_program));
  Plan plan;
  RETURN_IF_ERROR(WithStagedDumps(options, [&](const TranspileOptions& staged) -> absl::Status {
    ASSIGN_OR_RETURN(plan, MakePlan(std::move(main), std::move(startup), staged));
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

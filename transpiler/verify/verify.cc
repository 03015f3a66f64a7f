#include "transpiler/verify/verify.h"

#include <optional>

#include "base/status.h"
#include "base/text.h"
#include "blockmap/transpile.h"
#include "plan/codec/codec.h"
#include "plan/folder.h"
#include "plan/folder_layout.h"
#include "transpiler/verify/fluid.h"
#include "transpiler/verify/step.h"
#include "transpiler/verify/totals.h"

namespace blockmap {
namespace verify {
namespace {

// That each program is there, is of this plan, and is safe to walk.
void VerifyFiles(const Plan& plan, Faults& faults) {
  const BlockMap& map = plan.map;
  const int64_t trainers = map.target == Target::kNative ? 1 : map.trainers;
  if (std::ssize(plan.trainers) != trainers || plan.pservers.size() != map.pservers.size()) {
    faults.Add(kMapFile, "it needs programs for ", Counted(trainers, "trainer"), " and ",
               Counted(std::ssize(map.pservers), "pserver"), ", but the plan has them for ",
               plan.trainers.size(), " and ", plan.pservers.size());
  }
  ForEachProgram(plan, [&](const std::string& stem, const Program& program) {
    const proto::PlanStamp& stamp = program.header.blockmap_plan();
    if (stamp.fingerprint() != map.fingerprint || stamp.program() != stem) {
      faults.Add(ProgramFileName(stem, program), "it is stamped as ", Quote(stamp.program()),
                 " of plan ", Quote(stamp.fingerprint()), ", but this is plan ",
                 Quote(map.fingerprint));
    }
    if (const absl::Status status = CheckStructure(program); !status.ok()) {
      faults.Add(ProgramFileName(stem, program), status.message());
    }
  });
}

// Indexes one pserver at a time, so that memory follows the largest program and not their sum.
void VerifyNativePrograms(const Plan& plan, const MapIndex& map, Faults& faults) {
  const std::string trainer = TrainerStem(Target::kNative, 0);
  const Pushed pushed =
      VerifyTrainer(map, ProgramIndex(trainer, plan.trainers.front().main, faults),
                    ProgramIndex(trainer + kStartupSuffix, plan.trainers.front().startup, faults));
  StorageVerifier storage(map);
  TotalsVerifier totals(map);
  for (int j = 0; j < std::ssize(plan.pservers) && !faults.full(); ++j) {
    const PserverPrograms programs = {
        j, ProgramIndex(PserverStem(j), plan.pservers[j].main, faults),
        ProgramIndex(PserverStem(j) + kStartupSuffix, plan.pservers[j].startup, faults)};
    BlockOf block_of = storage.Add(programs);
    VerifyStep(map, pushed, programs, block_of);
    totals.Add(programs, block_of);
  }
  storage.Finish(faults);
  totals.Finish(faults);
}

}  // namespace
}  // namespace verify

std::vector<std::string> Verify(const Plan& plan) {
  verify::Faults faults;
  const std::optional<verify::MapIndex> map = verify::VerifyMap(plan.map, faults);
  verify::VerifyFiles(plan, faults);
  if (!map || !faults.empty()) return std::move(faults).Take();
  if (plan.map.target == Target::kNative) {
    verify::VerifyNativePrograms(plan, *map, faults);
  } else {
    verify::VerifyFluidPservers(plan, *map, verify::VerifyFluidTrainers(plan, *map, faults),
                                faults);
  }
  return std::move(faults).Take();
}

absl::StatusOr<Verdict> VerifyFolder(const std::filesystem::path& folder) {
  ASSIGN_OR_RETURN(SurveyedPlan survey, SurveyPlan(folder));
  std::vector<std::string> faults = std::move(survey.damage);
  if (faults.empty()) {
    faults = Verify(survey.plan);
  } else if (!survey.plan.map.pservers.empty()) {
    // An edited map disowns every program, so its own faults come first.
    verify::Faults of_map;
    verify::VerifyMap(survey.plan.map, of_map);
    const std::vector<std::string> causes = std::move(of_map).Take();
    faults.insert(faults.begin(), causes.begin(), causes.end());
  }
  if (faults.size() > kMaxFaults) faults.resize(kMaxFaults);
  return Verdict{std::move(survey.plan.map), std::move(faults)};
}

absl::StatusOr<std::vector<std::string>> VerifyPlan(const std::filesystem::path& folder) {
  ASSIGN_OR_RETURN(Verdict verdict, VerifyFolder(folder));
  return std::move(verdict.faults);
}

}  // namespace blockmap

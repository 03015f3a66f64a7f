#include "runtime/job.h"

#include "absl/strings/str_join.h"
#include "transpiler/base/status.h"
#include "transpiler/base/text.h"
#include "transpiler/planning/endpoints.h"

namespace blockmap {

absl::StatusOr<BlockMap> ReadJobMap(const JobOptions& options) {
  ASSIGN_OR_RETURN(BlockMap map, ReadBlockMap(options.plan));
  if (map.target != Target::kNative) {
    return BadInput("the plan in ", Quote(options.plan.string()),
                    " is for stock Paddle; transpile again without --target to run it here");
  }
  if (!options.pservers.empty()) {
    if (options.pservers.size() != map.pservers.size()) {
      return BadInput("the plan is for ", Counted(std::ssize(map.pservers), "pserver"), " but ",
                      Counted(std::ssize(options.pservers), "endpoint"),
                      " given; give one for each, or transpile again for that many");
    }
    ASSIGN_OR_RETURN(map.pservers, ParseEndpoints(absl::StrJoin(options.pservers, ",")));
  }
  map.trainers = options.trainers.value_or(map.trainers);
  if (map.trainers < 1 || map.trainers > kMostTrainers) {
    return BadInput("a job has 1 to ", kMostTrainers, " trainers, not ", map.trainers);
  }
  if (options.connect_timeout.count() <= 0 || options.failure_timeout.count() <= 0 ||
      options.step_timeout.value_or(std::chrono::seconds(1)).count() <= 0) {
    return BadInput("a timeout must be above zero");
  }
  return map;
}

}  // namespace blockmap

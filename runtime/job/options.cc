#include "runtime/job/options.h"

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/endpoints.h"
#include "plan/program/program.h"

namespace blockmap {

absl::StatusOr<BlockMap> ReadJobMap(const JobOptions& options) {
  ASSIGN_OR_RETURN(BlockMap map, ReadBlockMap(options.plan));
  if (map.target != Target::kNative) {
    return BadInput("the plan in ", Quote(options.plan.string()),
                    " is for stock Paddle; transpile again without --target to run it here");
  }
  return MapOfJob(std::move(map), options);
}

absl::StatusOr<BlockMap> MapOfJob(BlockMap map, const JobOptions& options) {
  if (!options.pservers.empty()) {
    if (options.pservers.size() != map.pservers.size()) {
      return BadInput("the plan is for ", Counted(std::ssize(map.pservers), "pserver"), " but ",
                      Counted(std::ssize(options.pservers), "endpoint"),
                      " given; give one for each, or transpile again for that many");
    }
    ASSIGN_OR_RETURN(map.pservers, ParseEndpoints(absl::StrJoin(options.pservers, ",")));
  }
  map.trainers = options.trainers.value_or(map.trainers);
  if (map.trainers < 1 || map.trainers > kMaxTrainers) {
    return BadInput("a job has 1 to ", kMaxTrainers, " trainers, not ", map.trainers);
  }
  if (options.connect_timeout.count() <= 0 || options.failure_timeout.count() <= 0 ||
      options.step_timeout.value_or(std::chrono::seconds(1)).count() <= 0) {
    return BadInput("a timeout must be above zero");
  }
  if (options.insecure && !options.credentials.empty()) {
    return BadInput("--insecure means no --credentials; leave one out");
  }
  return map;
}

absl::Status CheckRank(const BlockMap& map, int rank) {
  if (rank >= 0 && rank < map.trainers) return absl::OkStatus();
  return BadInput("the job has ", Counted(map.trainers, "trainer"), ", so none has rank ", rank,
                  "; ranks count from 0");
}

const Variable* FindPserverOnlyTable(const BlockMap& map) {
  for (const Variable& variable : map.variables) {
    if (variable.pull_rows && !variable.frozen()) return &variable;
  }
  return nullptr;
}

std::vector<bool> PserversThatTakeSteps(const BlockMap& map) {
  std::vector<bool> takes_steps(map.pservers.size(), map.replicas > 1);
  takes_steps[0] = true;
  for (const Variable& variable : map.variables) {
    for (const Block& block : variable.blocks) takes_steps[block.pserver] = true;
  }
  return takes_steps;
}

StateLimits StateLimitsOf(const BlockMap& map) {
  constexpr int64_t kEntryBytes = 128;
  absl::flat_hash_set<absl::string_view> served;
  for (const Variable& variable : map.variables) served.insert(variable.name);
  StateLimits limits;
  for (const Persistable& each : map.persistables) {
    if (each.kind < PersistableClass::kReplicated || served.contains(each.name)) continue;
    limits.header_bytes += kEntryBytes + std::ssize(each.name);
    limits.bytes += ElementCount(each.shape).value_or(0) *
                    DataTypeBytes(DataTypeNamed(each.dtype).value_or(proto::VarType::RAW));
  }
  // Room for the state of an optimizer that runs on the trainers.
  constexpr int64_t kStateTensors = 4;
  for (const Variable& variable : map.variables) {
    if (variable.pull_rows && variable.trainer_update_reason.empty()) continue;
    limits.header_bytes += 2 * kStateTensors * kEntryBytes;
    limits.bytes += kStateTensors * variable.elements() * variable.element_bytes();
  }
  limits.bytes += limits.header_bytes;
  return limits;
}

}  // namespace blockmap

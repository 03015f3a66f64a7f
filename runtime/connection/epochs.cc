#include "runtime/connection/epochs.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "plan/endpoints.h"
#include "plan/epoch.h"
#include "plan/log_line.h"
#include "runtime/wire/text.h"

namespace blockmap::connection {

wire::Epoch FirstEpochOf(const BlockMap& map) {
  wire::Epoch epoch;
  epoch.set_number(wire::kFirstEpoch);
  epoch.set_layout(map.fingerprint);
  for (const std::string& endpoint : map.pservers) {
    epoch.add_endpoints(endpoint);
    epoch.add_is_present(true);
  }
  return epoch;
}

bool IsWellFormed(const wire::Epoch& epoch, int trainers) {
  const int size = epoch.endpoints_size();
  const bool has_steps = epoch.trainer_steps_size() == trainers ||
                         (epoch.number() == wire::kFirstEpoch && epoch.trainer_steps().empty());
  const auto is_count = [](int64_t steps) { return steps >= 0 && steps <= wire::kMaxSamples; };
  return epoch.number() >= wire::kFirstEpoch && size <= kMaxPservers &&
         epoch.is_present_size() == size && epoch.coordinator() >= 0 &&
         epoch.coordinator() < size && epoch.is_present(epoch.coordinator()) && has_steps &&
         is_count(epoch.step()) && std::ranges::all_of(epoch.trainer_steps(), is_count);
}

Roster RosterOf(const wire::Epoch& epoch) {
  Roster roster(0);
  roster.epoch = epoch.number();
  roster.is_present.assign(epoch.is_present().begin(), epoch.is_present().end());
  roster.coordinator = epoch.coordinator();
  return roster;
}

void ReportEpoch(const wire::Epoch& epoch, BlockMap map, Reporter& reporter) {
  map.pservers.assign(epoch.endpoints().begin(), epoch.endpoints().end());
  const EpochNote note = {epoch.number(), epoch.step(), wire::Printable(epoch.reason())};
  reporter.MapInForce(BlockMapLogLine(MapInForce(map, RosterOf(epoch).is_present), note));
}

// A peer hangs up when it has lost another, so a closed connection does not say who is lost.
void ReportEnd(const Connection& lost, const std::string& why, Reporter& reporter) {
  const bool is_silent = lost.heartbeat().has_missed_two_pings();
  reporter.Info(absl::StrCat(is_silent ? why : "the job has lost a process or a connection",
                             "; waiting for the next epoch"));
}

// Trainer 0 may wait one failure timeout for a silent pserver before it proposes anything.
Duration PatienceBetweenEpochs(const JobOptions& options, bool replaces_trainers) {
  const Duration least = 3 * options.failure_timeout;
  return replaces_trainers ? std::max<Duration>(options.connect_timeout, least) : least;
}

}  // namespace blockmap::connection

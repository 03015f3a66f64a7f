// What trainers and pservers alike do with an epoch that a message describes.
#pragma once

#include "base/reporter.h"
#include "blockmap/client.h"
#include "runtime/connection/connection.h"
#include "runtime/connection/heartbeat.h"
#include "runtime/job/roster.h"
#include "runtime/wire/message.h"

namespace blockmap::connection {

wire::Epoch FirstEpochOf(const BlockMap& map);
// Whether its lists fit each other and a job of so many trainers. Check that before the rest.
bool IsWellFormed(const wire::Epoch& epoch, int trainers);
Roster RosterOf(const wire::Epoch& epoch);
void ReportEnd(const Connection& lost, const std::string& why, Reporter& reporter);
// Tells the log and the supervisor. `map` is the plan's.
void ReportEpoch(const wire::Epoch& epoch, BlockMap map, Reporter& reporter);
// How long a process waits for the next epoch to come into force.
Duration PatienceBetweenEpochs(const JobOptions& options, bool replaces_trainers);

}  // namespace blockmap::connection

#include "runtime/server/host.h"

#include "base/status.h"

namespace blockmap::server {

void Host::Fail(const absl::Status& failure) const {
  node.Fail(absl::IsAborted(failure) ? failure
                                     : InContext(ProcessId::Pserver(index).Name(), failure));
}

void Host::Blame(int rank, const absl::Status& fault) const {
  const ProcessId trainer = ProcessId::Trainer(rank);
  node.Fail(Blaming(trainer, absl::AbortedError(absl::StrCat(
                                 trainer.Name(), " sent a bad message: ", fault.message()))));
}

std::vector<std::string> TrackNames(int trainers) {
  std::vector<std::string> names = {"steps"};
  for (int rank = 0; rank < trainers; ++rank) names.push_back(absl::StrCat("from trainer ", rank));
  return names;
}

}  // namespace blockmap::server

// Tells trainers of saves: which one is due after each of their Dones, and how the one that they
// wait for has ended.
#pragma once

#include <map>
#include <vector>

#include "runtime/coordinator/saves.h"

namespace blockmap::coordinator {

class SaveNotices {
 public:
  // The references must outlive it.
  SaveNotices(const Members& members, const SaveSchedule& schedule, const Saves& saves)
      : members_(members),
        schedule_(schedule),
        saves_(saves),
        sent_notices_(members.trainers().size()) {}

  void OnStatus(int rank) { changed_.push_back(rank); }
  void OnAwaitSave(int rank, wire::RequestId request) { awaiting_[rank] = request; }
  void OnGone(int rank);
  bool IsAwaitingSave(int rank) const { return awaiting_.contains(rank); }

  // After the saves have advanced.
  void Advance();

 private:
  void Notify(const Trainer& trainer);

  const Members& members_;
  const SaveSchedule& schedule_;
  const Saves& saves_;
  std::vector<int> changed_;
  std::vector<int64_t> sent_notices_;  // By rank, to its present process.
  std::map<int, wire::RequestId> awaiting_;
};

}  // namespace blockmap::coordinator

// Which losses a running job can get over by itself, and which it has yet to get over.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/event.h"
#include "launcher/job/job_epoch.h"

namespace blockmap::launcher {

// A process is known by its index in the supervisor's list, and a pserver also by its own.
class Recovery {
 public:
  struct Loss {
    int process = 0;
    std::optional<int> pserver;
    int exit_status = 0;
    std::string what;  // Follows the process's name.
    bool has_used_restart = false;
  };

  void OnEvent(int process, const Event& event);
  void OnEpoch(const JobEpoch& epoch);

  // Whether the job's map has a place for that pserver. Until an epoch is known, all have one.
  bool HasPlaceFor(int pserver) const;
  // Whether it holds blocks that the job counts on.
  bool IsPresent(int pserver) const;
  bool has_replicas() const { return has_replicas_; }

  // Whether to wait and see. Only the pservers find out if a block has lost all of its owners.
  bool MayOutlive(int pserver) const;
  // Empty if another process can take that trainer's place. Absent if the trainer has not said.
  std::optional<std::string> ObstacleOf(int process) const;

  // A loss is open until an epoch shows that the job has got over it.
  void Open(Loss loss);
  void Close(int process);
  const std::vector<Loss>& open_losses() const { return losses_; }

 private:
  std::vector<bool> is_present_;
  bool has_replicas_ = false;
  bool has_started_ = false;
  std::map<int, std::string> obstacles_;
  std::vector<Loss> losses_;
};

}  // namespace blockmap::launcher

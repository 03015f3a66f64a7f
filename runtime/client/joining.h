// How a trainer joins a job, and what it learns of the pservers meanwhile. Until every pserver has
// welcomed it, it can go away without ending the job.
#pragma once

#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "runtime/client/buffers.h"
#include "runtime/client/job_flags.h"
#include "runtime/client/pserver_links.h"
#include "runtime/job/terms.h"

namespace blockmap::client {

// Nothing in it changes once the first values have come, so it may then be read without the lock.
struct JobFacts {
  struct ScalarPlace {
    int pserver = 0;
    int index = 0;  // Among that pserver's.
  };

  JobFlags flags;
  bool keeps_checkpoints = false;
  bool rate_is_settable = true;
  absl::flat_hash_map<std::string, std::vector<ScalarPlace>> scalars;
};

class Joining {
 public:
  // The references must outlive it.
  Joining(const BlockMap& map, int rank, Terms terms, connection::Node& node, PserverLinks& links,
          Buffers& buffers);

  void OnOpened(Connection& pserver);
  absl::Status OnWelcome(Connection& pserver, const wire::Control& message);

  bool is_done() const { return welcomes_ == links_.size(); }
  bool HasWelcomed(int pserver) const { return has_welcomed_[pserver]; }
  const JobFacts& facts() const { return facts_; }

 private:
  absl::Status CheckAgreesWithOthers(const Connection& pserver, const wire::Welcome& welcome);

  const BlockMap& map_;
  const int rank_;
  const Terms terms_;
  connection::Node& node_;
  PserverLinks& links_;
  Buffers& buffers_;
  std::vector<bool> has_welcomed_;
  int welcomes_ = 0;
  std::string first_start_;  // Of the first pserver to answer.
  JobFacts facts_;
};

}  // namespace blockmap::client

// How a trainer joins each epoch of a job, and what it learns of the pservers meanwhile. Until
// every pserver has welcomed it, it can go away without ending the job.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "runtime/client/job_flags.h"
#include "runtime/client/regrouping.h"
#include "runtime/job/terms.h"

namespace blockmap::client {

struct JobFacts {
  struct ScalarPlace {
    int pserver = 0;
    int index = 0;  // Among that pserver's.
  };

  // These three do not change once the first values have come, and may be read without the lock.
  JobFlags flags;
  bool keeps_checkpoints = false;
  bool is_resilient = false;  // The job can get over the loss of a process.
  bool rate_is_settable = true;
  absl::flat_hash_map<std::string, std::vector<ScalarPlace>> scalars;
};

class Joining {
 public:
  // The references must outlive it.
  Joining(const BlockMap& map, int rank, Terms terms, connection::Node& node);

  // `current` has the endpoints of a later epoch than the map's, if any are known.
  void DialAll(std::span<const std::string> current);
  void OnOpened(Connection& pserver);
  void OnGone(const Connection& pserver) { calls_.OnGone(pserver); }
  void OnNobodyListens(int line);
  absl::Status OnStanding(Connection& pserver, const wire::Control& message);
  absl::Status OnWelcome(Connection& pserver, const wire::Control& message);
  void Break(const std::string& why);
  // Returns true once for each epoch, when all its pservers have welcomed this trainer. The caller
  // then sends them a Join.
  bool Advance();
  void Tick();
  // Also tells the pservers that the epoch leaves out.
  void OnInForce(const wire::Epoch& epoch);

  bool has_joined() const { return has_joined_; }
  bool is_between_epochs() const { return regrouping_.is_between_epochs(); }
  // Whether the loss of a pserver leads to another epoch.
  bool can_regroup() const { return is_resilient_ || is_between_epochs(); }
  // These two are of the epoch that it has joined.
  const wire::Epoch& epoch() const { return *regrouping_.forming(); }
  Calls& calls() { return calls_; }
  // Whether that pserver has yet to welcome it, or then to send its first Done.
  bool Awaits(int pserver) const;
  const JobFacts& facts() const { return facts_; }
  void LearnFacts();

 private:
  absl::Status CheckAgreesWithOthers(const Connection& pserver, const wire::Welcome& welcome);

  const BlockMap& map_;
  const std::string first_layout_;
  const int rank_;
  const Terms terms_;
  connection::Node& node_;
  Calls calls_;
  Regrouping regrouping_;
  bool has_joined_ = false;
  bool is_resilient_ = false;
  std::optional<wire::Welcome> first_welcome_;
  JobFacts facts_;
};

}  // namespace blockmap::client

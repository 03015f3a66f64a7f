// How servers that keep checkpoints agree on their first values. The coordinator names a source,
// and each loads its own ranges from it. If one finds damage, all try the next.
#pragma once

#include <optional>
#include <set>

#include "runtime/coordinator/ack_collector.h"
#include "runtime/coordinator/checkpoint_folder.h"
#include "runtime/coordinator/members.h"
#include "runtime/job/background.h"

namespace blockmap::coordinator {

class Startup {
 public:
  struct Result {
    checkpoint::JobRecord job;
    bool is_own_checkpoint = false;
  };

  // The references must outlive it.
  Startup(connection::Node& node, const Members& members, CheckpointFolder& folder,
          BackgroundExecutor& background)
      : node_(node), members_(members), folder_(folder), background_(background) {}

  void OnServerJoined(int index) const;
  absl::Status OnLoaded(int server, const wire::Control& message);
  // Gives the result once, when all have loaded the same.
  std::optional<Result> Advance();

 private:
  enum class State { kUnbegun, kLoading, kOver };

  const wire::Load& source() const { return folder_.sources()[attempt_]; }
  void TrySource();
  void Refuse(const absl::Status& reason);
  void DescribeSource() const;

  connection::Node& node_;
  const Members& members_;
  CheckpointFolder& folder_;
  BackgroundExecutor& background_;
  State state_ = State::kUnbegun;
  size_t attempt_ = 0;
  AckCollector acks_;
  std::set<uint64_t> identities_;
  std::optional<absl::StatusOr<LoadedJob>> own_part_;
};

}  // namespace blockmap::coordinator

// Beside pserver 0: watches a folder of checkpoints, and has all pservers switch to each new one.
#pragma once

#include <map>

#include "base/reporter.h"
#include "runtime/serving/pserver_link.h"
#include "runtime/serving/read_only_pserver.h"

namespace blockmap::serving {

class Follower {
 public:
  // The references must outlive it. `links` are to all pservers, `first` among them.
  Follower(std::filesystem::path checkpoints, const BlockMap& map, std::vector<PserverLink> links,
           ReadOnlyPserver& first, Reporter& reporter)
      : checkpoints_(std::move(checkpoints)),
        map_(map),
        links_(std::move(links)),
        first_(first),
        reporter_(reporter) {}

  // Goes on to the newest checkpoint that is sound, and frees the steps that no reader holds. It
  // fails only if there are checkpoints and it has never been able to serve any.
  absl::Status Poll();

 private:
  using Clock = std::chrono::steady_clock;
  // A checkpoint's manifest as a file: another at the same path has another stamp.
  using Stamp = std::tuple<std::string, uint64_t, int64_t, int64_t>;
  // One that is still being copied into the folder may be whole a little later.
  struct Failure {
    absl::Status status;
    Clock::duration pause = std::chrono::milliseconds(500);
    Clock::time_point next_try;
  };

  absl::Status AskAll(const wire::ServingRequest& request);
  absl::Status TellWhatToKeep();
  absl::Status Serve(const std::filesystem::path& path, const Stamp& stamp);
  absl::Status ServeNewest();
  void NoteFailure(const std::filesystem::path& path, const Stamp& stamp,
                   const absl::Status& status);
  void NoteObstacle(const absl::Status& status);

  const std::filesystem::path checkpoints_;
  const BlockMap& map_;
  std::vector<PserverLink> links_;
  ReadOnlyPserver& first_;
  Reporter& reporter_;
  std::optional<Stamp> served_stamp_;
  wire::ServingRequest served_order_;
  int64_t served_step_ = 0;
  std::map<Stamp, Failure> failures_;
  absl::Status obstacle_;
};

}  // namespace blockmap::serving

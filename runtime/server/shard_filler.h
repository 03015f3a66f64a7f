// Fills a new shard from the pservers that have its values now, this one included.
//
// Tables are copied in passes while steps go on, and each pass fetches only what has changed since
// the one before. The last runs while the job waits, and also fetches all that changes in every
// step.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "runtime/server/host.h"
#include "runtime/server/store_scheduler.h"

namespace blockmap::server {

class ShardFiller {
 public:
  // `node` and `shard` must outlive it. `current` is the map that the pservers of `epoch` serve.
  ShardFiller(connection::Node& node, update::Shard& shard, const BlockMap& current,
              const wire::Epoch& epoch);

  void StartPass(bool is_last);
  // Present once the pass is over: the bytes that it has fetched.
  std::optional<absl::StatusOr<int64_t>> result() const;
  // Hangs up. It may be destroyed once it is idle, and no link is ending.
  void Stop();
  bool is_idle() const { return scheduler_.is_idle(); }
  connection::Task* TakeTask() { return scheduler_.Take(); }

  bool HasLine(int line) const;
  void OnOpened(Connection& connection);
  void OnControl(const Connection& connection, const Envelope& envelope);
  void Fail(const absl::Status& failure);

 private:
  // A range that one pserver has. It is either of a holding, or shards of a hashed table.
  struct Part {
    int64_t persistable = 0;
    int64_t first = 0;
    int64_t count = 0;
    std::optional<update::Holding> holding;
    update::HashedBlock* table = nullptr;
    bool is_copied_ahead = false;
    std::optional<uint32_t> since;
    uint32_t next_since = 0;
  };
  struct Source {
    int line = 0;
    Connection* connection = nullptr;
    std::vector<Part> parts;
    size_t next = 0;      // In this pass.
    int64_t covered = 0;  // Of that part.
    bool is_asked = false;
  };

  void AddParts(const Part& whole, const Variable& variable, int64_t unit, const Roster& roster);
  void AskMore();
  absl::Status OnFetched(Source& source, const Envelope& envelope);
  absl::Status Write(const Part& part, int64_t first, const wire::Fetched& fetched,
                     wire::Bytes bytes) const;
  void Submit(std::function<absl::Status()> work);

  connection::Node& node_;
  update::Shard& shard_;
  const wire::Epoch epoch_;
  std::map<int, Source> sources_;  // By pserver.
  StoreScheduler scheduler_;
  bool is_passing_ = false;
  bool is_last_ = false;
  int unwritten_ = 0;
  int64_t bytes_ = 0;
  absl::Status failure_;
};

}  // namespace blockmap::server

// Gives other pservers the values of this one's blocks, for a migration. Steps go on meanwhile, so
// a reader comes back for what has changed since.
#pragma once

#include <map>

#include "runtime/server/host.h"
#include "runtime/server/store_scheduler.h"

namespace blockmap::server {

class BlockSource {
 public:
  // Both must outlive it.
  BlockSource(const Host& host, StoreScheduler& scheduler) : host_(host), scheduler_(scheduler) {}

  // Between these two, tables remember when each row has changed, at four bytes a row.
  void Open() { SetStamps(true); }
  void Close() { SetStamps(false); }
  absl::Status Take(const Connection& reader, const wire::Control& message);

 private:
  struct Answer {
    wire::Fetched fetched;
    wire::SharedBuffer bytes;
  };

  void SetStamps(bool is_on);
  void ReadElements(const update::Holding& holding, const wire::Fetch& fetch, Answer& answer) const;
  static void ReadShards(const update::HashedBlock& table, const wire::Fetch& fetch,
                         Answer& answer);

  const Host& host_;
  StoreScheduler& scheduler_;
  bool is_open_ = false;
  std::multimap<int64_t, update::Holding> holdings_;  // By persistable, while it is open.
};

// Whether only some of its rows change in a step, so that copying it ahead of time pays.
bool ChangesByRows(const update::Shard& shard, const update::Holding& holding);

}  // namespace blockmap::server

// Fetches rows of tables from the owners of their blocks.
#pragma once

#include <vector>

#include "runtime/client/row_batch.h"
#include "runtime/client/steps.h"

namespace blockmap::client {

class Lookups {
 public:
  // The references must outlive it.
  Lookups(const BlockMap& map, Buffers& buffers, PserverLinks& links, Requests& requests,
          const Steps& steps)
      : map_(map),
        buffers_(buffers),
        links_(links),
        requests_(requests),
        steps_(steps),
        tables_(map.variables.size()) {}

  // Swaps `batch` for an old one, whose memory the caller can use again.
  absl::Status Pull(int variable, RowBatch& batch, std::span<std::byte> rows);
  absl::StatusOr<wire::Destination> Place(int pserver, const wire::Header& header);

  // These two need no lock. Once the answers are in, the second writes the rows to where they were
  // asked for.
  const RowBatch& last_pull(int variable) const { return tables_[variable].batch; }
  void Deliver();

 private:
  struct Table {
    RowBatch batch;
    std::byte* undelivered_to = nullptr;
  };

  const BlockMap& map_;
  Buffers& buffers_;
  PserverLinks& links_;
  Requests& requests_;
  const Steps& steps_;
  std::vector<Table> tables_;  // By variable.
  std::vector<int> undelivered_;
};

}  // namespace blockmap::client

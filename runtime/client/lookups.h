// Fetches rows of tables from the owners of their blocks.
#pragma once

#include <memory>
#include <vector>

#include "runtime/client/buffers.h"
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

  // Only the trainer's own calls change what these five use, so they need no lock.
  // One that nothing else holds, for the caller to sort.
  std::shared_ptr<RowBatch> SpareBatch(int variable);
  // It may be null.
  const RowBatch* last_pull(int variable) const { return tables_[variable].last.get(); }
  // Null unless it was fetched after the last step, and nothing can have changed its rows since.
  const std::shared_ptr<RowBatch>& prefetched(int variable) const {
    return tables_[variable].prefetched;
  }
  bool is_undelivered(int variable) const { return tables_[variable].is_undelivered; }
  // Once the answers are in: gives the batches their rows.
  void Deliver();

  absl::Status CheckCanRead(int variable) const;
  // If there is a `scatter_to`, Deliver also writes a row for each id there.
  absl::Status Pull(int variable, std::shared_ptr<RowBatch> batch, std::byte* scatter_to = nullptr);
  // After a step's end has been sent. Each pserver answers as soon as it has applied that step.
  absl::Status Prefetch(int variable, std::shared_ptr<RowBatch> batch);
  void ForgetPrefetched();
  // Asks again for all that has not been delivered.
  void Resend();
  // Batches are divided by the blocks that were. At most a prefetch is under way, and is given up.
  void OnNewLayout();
  absl::StatusOr<wire::Destination> Place(int pserver, const wire::Header& header);

 private:
  struct Table {
    std::vector<std::shared_ptr<RowBatch>> batches;
    std::shared_ptr<RowBatch> last;  // It has the table's room in the shared memory.
    std::shared_ptr<RowBatch> prefetched;
    bool is_undelivered = false;
    std::byte* scatter_to = nullptr;
  };

  absl::Status Ask(int variable, std::shared_ptr<RowBatch> batch, std::byte* scatter_to);
  void Send(int variable);

  const BlockMap& map_;
  Buffers& buffers_;
  PserverLinks& links_;
  Requests& requests_;
  const Steps& steps_;
  std::vector<Table> tables_;  // By variable.
  std::vector<int> undelivered_;
  std::vector<int> prefetched_;
};

}  // namespace blockmap::client

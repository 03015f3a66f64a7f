// Receives the combined gradients that answer a preview.
#pragma once

#include <vector>

#include "runtime/client/buffers.h"
#include "runtime/client/preview.h"
#include "runtime/client/steps.h"

namespace blockmap::client {

class Previews {
 public:
  // The references must outlive it.
  Previews(const BlockMap& map, const JobFacts& facts, Buffers& buffers, PserverLinks& links,
           Requests& requests, const Steps& steps);

  absl::StatusOr<wire::Destination> Place(int pserver, const wire::Header& header);
  absl::Status OnPreviewed(int pserver, const Envelope& envelope);
  void OnOtherWaits(const wire::PreviewWaits& waits) { other_waits_ = waits; }
  // While another trainer's preview waits for this one: the collectives that it had begun.
  std::optional<int64_t> awaited_after_collectives() const;

  // Forgets the part of an answer that has come, and follows the map.
  void Reset();
  // Once the answers are in, and without the lock.
  Preview Take();

 private:
  struct Answer {
    bool has_come = false;
    int64_t row_count = 0;
    wire::SharedBuffer rows;  // Ids, and then their values.
  };

  void AppendRows(const Variable& table, const Block& block, Preview::Rows& rows) const;

  const BlockMap& map_;
  const JobFacts& job_;
  Buffers& buffers_;
  PserverLinks& links_;
  Requests& requests_;
  const Steps& steps_;
  std::optional<wire::PreviewWaits> other_waits_;
  std::vector<Answer> answers_;  // By the block's id.
  wire::Previewed facts_;
};

}  // namespace blockmap::client

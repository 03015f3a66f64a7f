// Sends a trainer's gradients to the owners of their blocks.
#pragma once

#include <vector>

#include "runtime/client/buffers.h"
#include "runtime/client/offered_gradient.h"
#include "runtime/client/row_batch.h"
#include "runtime/client/steps.h"

namespace blockmap::client {

class Gradients {
 public:
  // The references must outlive it.
  Gradients(const BlockMap& map, Buffers& buffers, PserverLinks& links, Steps& steps)
      : map_(map),
        buffers_(buffers),
        links_(links),
        steps_(steps),
        offers_(map.variables.size()),
        pushed_rows_(map.variables.size()),
        assigned_rounds_(map.variables.size(), -1),
        skipped_rounds_(map.variables.size(), -1),
        offer_epochs_(map.variables.size()) {}

  // These three touch whole gradients, and need no lock. The first comes if WantsOffer says so,
  // and returns whether Offer is to follow.
  absl::StatusOr<bool> CopyForOffer(int variable);
  bool IsAsOffered(int variable) const {
    return offers_[variable].Equals(buffers_.Gradient(variable));
  }
  // Empty while pservers may be reading it.
  std::span<std::byte> RoomForRows(int variable) const;

  absl::StatusOr<bool> WantsOffer(int variable) const;
  void Offer(int variable);
  // Before a Done, since an async pserver answers from the memory that holds them.
  void ForgetOffers();
  absl::Status Push(int variable, bool is_as_offered);
  // Swaps `batch` for an old one, whose memory the caller can use again.
  absl::Status PushRows(int variable, RowBatch& batch);
  absl::Status Skip(int variable);
  // Says that the push which follows has the variable's new values.
  absl::Status Assign(int variable);
  // In this step. It needs no lock.
  bool is_assigned(int variable) const { return assigned_rounds_[variable] == steps_.round(); }

  // Sends again all that the open step or preview has sent.
  void Resend();

 private:
  void QueueInChunks(wire::Kind kind, int pserver, const Block& block, wire::Bytes gradient,
                     int64_t unit);
  void SendDense(int variable, bool is_as_offered);
  void SendRows(int variable);
  void SendAssign(int variable);
  void SendSkip(int variable);

  const BlockMap& map_;
  Buffers& buffers_;
  PserverLinks& links_;
  Steps& steps_;
  std::vector<OfferedGradient> offers_;   // By variable.
  std::vector<RowBatch> pushed_rows_;     // Likewise.
  std::vector<int64_t> assigned_rounds_;  // Likewise.
  std::vector<int64_t> skipped_rounds_;   // Likewise.
  std::vector<uint32_t> offer_epochs_;    // Likewise. Pservers keep no offer beyond its epoch.
};

// The header of a frame about one part of a batch. It says where the rows are in shared memory, if
// they are, and the pserver can see it.
wire::Header HeaderOfRows(wire::Kind kind, const Variable& table, const RowBatch& batch,
                          const RowBatch::Part& part, int pserver, const PserverLinks& links,
                          const Buffers& buffers);

}  // namespace blockmap::client

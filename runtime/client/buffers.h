// The parameters and gradients that a client lends to its caller.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "runtime/memory/arenas.h"
#include "runtime/memory/mapping.h"

namespace blockmap::client {

class Buffers {
 public:
  // `map` must outlive it. With `shareable`, pservers of this host may map the gradients.
  static absl::StatusOr<Buffers> Create(const BlockMap& map, bool shareable);

  int descriptor() const { return shared_.descriptor(); }
  const PserverArena& arena(int pserver) const { return arenas_[pserver]; }

  std::span<const std::byte> Parameter(int variable) const;
  std::span<std::byte> Gradient(int variable) const;
  // In sync mode: where a preview's combined gradient goes, once there is room for it.
  absl::Status MakeRoomForPreviews();
  std::span<std::byte> Combined(int variable) const;
  // In the shared memory, if there is any.
  std::span<std::byte> RoomForRows(int variable, bool pushed) const;
  int64_t SharedOffsetOf(const std::byte* address) const { return address - shared_.data(); }
  // Where a block's values go when they come over a link.
  std::byte* ValuesOf(const OwnedBlock& owned) const;

  // Reads the pserver's blocks in place from now on, as far as pages allow.
  absl::Status ShareWith(int pserver, int descriptor);
  // Copies the rest of them, once the pserver has ended a step.
  void Refresh(int pserver) const;
  // The files behind all parameters, so that a PrivateView can map them.
  std::vector<FilePages> Pages() const;

 private:
  struct Copy {
    const std::byte* from;
    std::byte* to;
    int64_t bytes;
  };
  struct View {
    Mapping memory;
    std::vector<Copy> copies;
    std::optional<FileDescriptor> file;
  };

  explicit Buffers(const BlockMap& map);

  const BlockMap* map_;
  TrainerArena layout_;
  std::vector<PserverArena> arenas_;
  Mapping shared_;
  Mapping own_values_;           // Unless async pservers may write their copies to `shared_`.
  std::byte* values_ = nullptr;  // Laid out by `layout_`.
  Mapping own_combined_;         // If `shared_` cannot be shared, and so has only the gradients.
  std::vector<std::span<const std::byte>> parameters_;
  std::vector<View> views_;  // By pserver.
  std::vector<FilePages> overlays_;
};

}  // namespace blockmap::client

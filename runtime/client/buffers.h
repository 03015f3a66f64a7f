// The parameters and gradients that a client lends to its caller.
#pragma once

#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "runtime/job/roster.h"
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
  // Where a block's values go when they come over a link. Call the first at each new epoch.
  absl::Status MakeRoomForValues();
  std::byte* ValuesOf(const OwnedBlock& owned) const;

  struct Owners {
    explicit Owners(Roster present) : roster(std::move(present)) {}

    Roster roster;
    std::vector<std::optional<FileDescriptor>> memories;  // By pserver, if it shares any.
  };
  // Reads their blocks in place from now on, as far as pages allow. Only the first call may move
  // a parameter.
  absl::Status Follow(Owners owners);
  // Copies the rest of the values, once the pservers have ended a step.
  void Refresh() const;
  // The map has other blocks now.
  void OnNewLayout();
  // The files behind all parameters, so that a PrivateView can map them.
  std::vector<FilePages> Pages() const;
  // Goes up whenever those change.
  int64_t pages_version() const { return pages_version_; }

 private:
  struct Copy {
    const std::byte* from;
    std::byte* to;
    int64_t bytes;
  };
  struct View {
    Mapping memory;
    std::optional<FileDescriptor> file;
  };
  // A pserver's memory as it was first mapped, in which whole variables lie. If that pserver no
  // longer has them there, other pages take its place.
  struct Home {
    View view;
    int pserver = 0;
    std::vector<bool> present;  // The pservers, which decide whose blocks those are.
    Mapping replacement;
  };

  bool IsFollowing(const Owners& owners) const;
  absl::Status LeaveStaleHomes(const Owners& owners);
  absl::Status Show(const OwnedBlock& owned, const std::byte* from, int descriptor, int64_t offset);

  explicit Buffers(const BlockMap& map);

  const BlockMap* map_;
  TrainerArena layout_;
  std::vector<PserverArena> arenas_;
  Mapping shared_;
  Mapping own_values_;           // Unless async pservers may write their copies to `shared_`.
  std::byte* values_ = nullptr;  // Laid out by `layout_`.
  Mapping own_combined_;         // If `shared_` cannot be shared, and so has only the gradients.
  std::vector<std::span<const std::byte>> parameters_;
  // Those values again, in an epoch after the first, when other pages may lie over some of them.
  Mapping landing_;
  int epochs_ = 0;
  std::vector<Home> homes_;
  std::vector<View> views_;     // By pserver.
  std::vector<bool> followed_;  // Likewise: who was present. Empty after a change of layout.
  std::vector<Copy> copies_;
  int64_t pages_version_ = 0;
  std::vector<FilePages> overlays_;
};

}  // namespace blockmap::client

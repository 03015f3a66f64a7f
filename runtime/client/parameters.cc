#include "runtime/client/parameters.h"

#include <fcntl.h>

#include <cerrno>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace blockmap::client {
namespace {

ValueOrigin OriginIn(const wire::Done& done) {
  if (done.origin() == wire::Done::STARTUP_PROGRAM) return ValueOrigin::kStartupProgram;
  if (done.origin() == wire::Done::CHANGED_MODEL) return ValueOrigin::kChangedModel;
  return done.origin() == wire::Done::INIT_FILE ? ValueOrigin::kInitFile : ValueOrigin::kTraining;
}

}  // namespace

absl::Status Parameters::OnNewEpoch() {
  const Roster& roster = links_.roster();
  Buffers::Owners& owners = new_owners_.emplace(roster);
  shared_bytes_ = 0;
  for (int pserver = 0; pserver < links_.size(); ++pserver) {
    std::optional<FileDescriptor>& memory = owners.memories.emplace_back();
    if (!links_[pserver].shares_memory) continue;
    // A link may close while its pages are still mapped.
    memory.emplace(fcntl(links_[pserver].connection->peer_memory(), F_DUPFD_CLOEXEC, 0));
    if (memory->get() < 0) return FileError("keep", "a pserver's memory", errno);
    for (const OwnedBlock& owned : buffers_.arena(pserver).blocks) {
      const bool is_sent = !owned.variable->pull_rows && roster.PrimaryOf(*owned.block) == pserver;
      if (is_sent) shared_bytes_ += owned.bytes();
    }
  }
  return buffers_.MakeRoomForValues();
}

absl::StatusOr<wire::Destination> Parameters::Place(int pserver, const wire::Header& header) const {
  const PserverArena& arena = buffers_.arena(pserver);
  const std::optional<int> block = arena.Find(header.block);
  if (!block || links_[pserver].shares_memory) return wire::Unexpected(header);
  const OwnedBlock& owned = arena.blocks[*block];
  if (owned.variable->pull_rows || header.offset < 0 || header.size < 0 ||
      header.size > owned.block->size_elements - header.offset) {
    return wire::Unexpected(header);
  }
  return wire::Destination{{buffers_.ValuesOf(owned) + header.offset * owned.element_bytes,
                            static_cast<size_t>(header.size * owned.element_bytes)}};
}

void Parameters::NoteFigures(const wire::Done& done) {
  if (steps_.has_stepped() && !steps_.is_finished() && done.has_rate()) rate_ = done.rate();
  if (done.has_total()) total_ = done.total();
}

void Parameters::set_origin(const wire::Done& first) { origin_ = OriginIn(first); }

void Parameters::OnComplete() {
  is_undelivered_ = true;
  links_.AddTraffic({.received_bytes = shared_bytes_});
  if (!new_owners_) return;
  owners_to_follow_.emplace(*std::move(new_owners_));
  new_owners_.reset();
}

absl::Status Parameters::Deliver() {
  if (!std::exchange(is_undelivered_, false)) return absl::OkStatus();
  if (owners_to_follow_) {
    RETURN_IF_ERROR(buffers_.Follow(*std::move(owners_to_follow_)));
    owners_to_follow_.reset();
  }
  buffers_.Refresh();
  return absl::OkStatus();
}

}  // namespace blockmap::client

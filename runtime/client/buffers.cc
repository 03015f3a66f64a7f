#include "runtime/client/buffers.h"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <functional>

#include "base/round_up.h"
#include "base/status.h"

namespace blockmap::client {

namespace {

uint64_t IdentityOf(const std::optional<FileDescriptor>& memory) {
  return memory ? IdentityOfMemory(memory->get()) : 0;
}

}  // namespace

Buffers::Buffers(const BlockMap& map) : map_(&map), layout_(map), arenas_(PserverArenas(map)) {}

absl::StatusOr<Buffers> Buffers::Create(const BlockMap& map, bool shareable) {
  Buffers buffers(map);
  const TrainerArena& layout = buffers.layout_;
  ASSIGN_OR_RETURN(
      buffers.shared_,
      shareable ? Mapping::Shareable(layout.dense_bytes, layout.shared_bytes - layout.dense_bytes)
                : Mapping::Private(layout.bytes));
  if (map.mode == Mode::kAsync && shareable) {
    buffers.values_ = buffers.shared_.data() + layout.bytes;
  } else {
    ASSIGN_OR_RETURN(buffers.own_values_, Mapping::Shareable(layout.bytes));
    buffers.values_ = buffers.own_values_.data();
  }
  buffers.parameters_.resize(map.variables.size());
  for (size_t index = 0; index < map.variables.size(); ++index) {
    const Variable& variable = map.variables[index];
    if (variable.pull_rows) continue;
    buffers.parameters_[index] = std::span(buffers.values_ + layout.offsets[index],
                                           variable.elements() * variable.element_bytes());
  }
  return buffers;
}

std::span<const std::byte> Buffers::Parameter(int variable) const {
  if (variable < 0 || variable >= std::ssize(parameters_)) return {};
  return parameters_[variable];
}

std::span<std::byte> Buffers::Gradient(int variable) const {
  const size_t bytes = Parameter(variable).size();
  if (bytes == 0 || map_->variables[variable].push_rows) return {};
  return {shared_.data() + layout_.offsets[variable], bytes};
}

absl::Status Buffers::MakeRoomForPreviews() {
  if (descriptor() >= 0 || own_combined_.data() != nullptr) return absl::OkStatus();
  ASSIGN_OR_RETURN(own_combined_, Mapping::Private(layout_.bytes));
  return absl::OkStatus();
}

std::span<std::byte> Buffers::Combined(int variable) const {
  const size_t bytes = Gradient(variable).size();
  std::byte* const start =
      descriptor() >= 0 ? shared_.data() + layout_.bytes : own_combined_.data();
  if (bytes == 0 || start == nullptr) return {};
  return {start + layout_.offsets[variable], bytes};
}

std::span<std::byte> Buffers::RoomForRows(int variable, bool pushed) const {
  if (descriptor() < 0) return {};
  const TrainerArena::RowRoom& room = layout_.row_rooms[variable];
  return shared_.bytes().subspan(room.offset + (pushed ? room.bytes : 0), room.bytes);
}

absl::Status Buffers::MakeRoomForValues() {
  if (++epochs_ != 2 || own_values_.data() == nullptr) return absl::OkStatus();
  ASSIGN_OR_RETURN(
      landing_, Mapping::OfPeer(own_values_.descriptor(), layout_.bytes, Mapping::Access::kWrite));
  return absl::OkStatus();
}

std::byte* Buffers::ValuesOf(const OwnedBlock& owned) const {
  return (landing_.data() != nullptr ? landing_.data() : values_) +
         layout_.offsets[owned.variable_index] + owned.offset_bytes();
}

void Buffers::OnNewLayout() {
  arenas_ = PserverArenas(*map_);
  followed_.clear();
}

bool Buffers::IsFollowing(const Owners& owners) const {
  if (followed_ != owners.roster.is_present) return false;
  for (size_t pserver = 0; pserver < views_.size(); ++pserver) {
    if (IdentityOf(views_[pserver].file) != IdentityOf(owners.memories[pserver])) return false;
  }
  return true;
}

absl::Status Buffers::LeaveStaleHomes(const Owners& owners) {
  for (Home& home : homes_) {
    const bool stands = home.view.file && home.pserver < owners.roster.size() &&
                        IdentityOf(home.view.file) == IdentityOf(owners.memories[home.pserver]) &&
                        owners.roster.is_present == home.present;
    if (stands) continue;
    if (home.view.file) {
      ASSIGN_OR_RETURN(home.replacement, Mapping::Shareable(std::ssize(home.view.memory.bytes())));
    }
    RETURN_IF_ERROR(home.view.memory.Share(home.replacement.descriptor()));
    home.view.file.reset();
  }
  return own_values_.Share(own_values_.descriptor());
}

// `from` is at `offset` in the file.
absl::Status Buffers::Show(const OwnedBlock& owned, const std::byte* from, int descriptor,
                           int64_t offset) {
  std::byte* const to =
      const_cast<std::byte*>(parameters_[owned.variable_index].data()) + owned.offset_bytes();
  const Mapping* region = &own_values_;
  for (const Home& home : homes_) {
    const std::span<std::byte> bytes = home.view.memory.bytes();
    if (std::less()(to, bytes.data()) || !std::less()(to, bytes.data() + bytes.size())) continue;
    if (home.view.file) return absl::OkStatus();
    region = &home.view.memory;
  }
  if (region == &own_values_ && descriptor == own_values_.descriptor()) return absl::OkStatus();
  const int64_t page = PageBytes();
  if (!owned.is_page_congruent()) {
    copies_.push_back({from, to, owned.bytes()});
    return absl::OkStatus();
  }
  // A variable that has such a block is large, and so starts a page wherever it lies.
  const int64_t head = (page - offset % page) % page;
  const int64_t pages = (owned.bytes() - head) / page * page;
  RETURN_IF_ERROR(region->Overlay(to + head - region->data(), descriptor, offset + head, pages,
                                  Mapping::Access::kRead));
  overlays_.push_back({{to + head, static_cast<size_t>(pages)}, descriptor, offset + head});
  copies_.push_back({from, to, head});
  copies_.push_back({from + head + pages, to + head + pages, owned.bytes() - head - pages});
  return absl::OkStatus();
}

absl::Status Buffers::Follow(Owners owners) {
  if (map_->mode == Mode::kAsync || IsFollowing(owners)) return absl::OkStatus();
  const bool is_first = pages_version_++ == 0;
  if (!is_first) RETURN_IF_ERROR(LeaveStaleHomes(owners));
  overlays_.clear();
  copies_.clear();
  views_.clear();
  followed_ = owners.roster.is_present;
  for (int pserver = 0; pserver < owners.roster.size(); ++pserver) {
    View& view = views_.emplace_back(View{Mapping(), std::move(owners.memories[pserver])});
    const auto map = [&] {
      return Mapping::OfPeer(view.file->get(), arenas_[pserver].bytes, Mapping::Access::kRead);
    };
    if (view.file) {
      ASSIGN_OR_RETURN(view.memory, map());
    }
    if (view.file && is_first) {
      Home& home = homes_.emplace_back(Home{View(), pserver, followed_});
      ASSIGN_OR_RETURN(home.view.memory, map());
      home.view.file.emplace(fcntl(view.file->get(), F_DUPFD_CLOEXEC, 0));
      if (home.view.file->get() < 0) return FileError("keep", "a pserver's memory", errno);
    }
    for (const OwnedBlock& owned : arenas_[pserver].blocks) {
      if (owned.variable->pull_rows || owners.roster.PrimaryOf(*owned.block) != pserver) continue;
      if (!view.file) {
        const int64_t offset = layout_.offsets[owned.variable_index] + owned.offset_bytes();
        RETURN_IF_ERROR(Show(owned, ValuesOf(owned), own_values_.descriptor(), offset));
      } else if (is_first && owned.variable->blocks.size() == 1) {
        parameters_[owned.variable_index] =
            homes_.back().view.memory.bytes().subspan(owned.arena_offset, owned.bytes());
      } else {
        RETURN_IF_ERROR(Show(owned, view.memory.data() + owned.arena_offset, view.file->get(),
                             owned.arena_offset));
      }
    }
  }
  return absl::OkStatus();
}

void Buffers::Refresh() const {
  for (const Copy& copy : copies_) std::memcpy(copy.to, copy.from, copy.bytes);
}

std::vector<FilePages> Buffers::Pages() const {
  std::vector<FilePages> overlays = overlays_;
  std::ranges::sort(overlays, std::less(), [](const FilePages& each) { return each.pages.data(); });
  std::vector<FilePages> all = overlays;
  const auto add_rest = [&](const Mapping& region, std::byte* next, int64_t bytes, int descriptor) {
    std::byte* const end = next + RoundUp(bytes, PageBytes());
    for (const FilePages& overlay : overlays) {
      std::byte* const start = overlay.pages.data();
      if (std::less()(start, next) || !std::less()(start, end)) continue;
      all.push_back({{next, start}, descriptor, next - region.data()});
      next = start + overlay.pages.size();
    }
    all.push_back({{next, end}, descriptor, next - region.data()});
  };
  const Mapping& own = own_values_.data() != nullptr ? own_values_ : shared_;
  add_rest(own, values_, layout_.bytes, own.descriptor());
  for (const Home& home : homes_) {
    const Mapping& memory = home.view.memory;
    add_rest(memory, memory.data(), std::ssize(memory.bytes()),
             home.view.file ? home.view.file->get() : home.replacement.descriptor());
  }
  std::erase_if(all, [](const FilePages& each) { return each.pages.empty(); });
  return all;
}

}  // namespace blockmap::client

#include "runtime/client/buffers.h"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "base/round_up.h"
#include "base/status.h"

namespace blockmap::client {

Buffers::Buffers(const BlockMap& map)
    : map_(&map), layout_(map), arenas_(PserverArenas(map)), views_(map.pservers.size()) {}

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

std::byte* Buffers::ValuesOf(const OwnedBlock& owned) const {
  return values_ + layout_.offsets[owned.variable_index] + owned.offset_bytes();
}

absl::Status Buffers::ShareWith(int pserver, int descriptor) {
  if (map_->mode == Mode::kAsync) return absl::OkStatus();
  View& view = views_[pserver];
  ASSIGN_OR_RETURN(view.memory,
                   Mapping::OfPeer(descriptor, arenas_[pserver].bytes, Mapping::Access::kRead));
  // A link may close while its pages are still mapped.
  view.file.emplace(fcntl(descriptor, F_DUPFD_CLOEXEC, 0));
  if (view.file->get() < 0) return FileError("keep", "a pserver's memory", errno);
  const int64_t page = PageBytes();
  for (const OwnedBlock& owned : arenas_[pserver].blocks) {
    if (owned.variable->pull_rows) continue;
    const std::byte* from = view.memory.data() + owned.arena_offset;
    std::byte* to = ValuesOf(owned);
    if (owned.variable->blocks.size() == 1) {
      parameters_[owned.variable_index] = std::span(from, owned.bytes());
    } else if (!owned.is_page_congruent()) {
      view.copies.push_back({from, to, owned.bytes()});
    } else {
      const int64_t head = (page - owned.arena_offset % page) % page;
      const int64_t pages = (owned.bytes() - head) / page * page;
      RETURN_IF_ERROR(own_values_.Overlay(to + head - values_, descriptor,
                                          owned.arena_offset + head, pages,
                                          Mapping::Access::kRead));
      overlays_.push_back(
          {{to + head, static_cast<size_t>(pages)}, view.file->get(), owned.arena_offset + head});
      view.copies.push_back({from, to, head});
      view.copies.push_back({from + head + pages, to + head + pages, owned.bytes() - head - pages});
    }
  }
  return absl::OkStatus();
}

void Buffers::Refresh(int pserver) const {
  for (const Copy& copy : views_[pserver].copies) std::memcpy(copy.to, copy.from, copy.bytes);
}

std::vector<FilePages> Buffers::Pages() const {
  std::vector<FilePages> all = overlays_;
  std::ranges::sort(all, {}, [](const FilePages& each) { return each.pages.data(); });
  const Mapping& home = own_values_.data() != nullptr ? own_values_ : shared_;
  std::byte* own = values_;
  for (size_t i = 0; i < overlays_.size(); ++i) {
    const std::span<std::byte> overlay = all[i].pages;
    all.push_back({{own, overlay.data()}, home.descriptor(), own - home.data()});
    own = overlay.data() + overlay.size();
  }
  all.push_back({{own, values_ + layout_.bytes}, home.descriptor(), own - home.data()});
  for (const View& view : views_) {
    if (!view.file) continue;
    const size_t bytes = RoundUp(std::ssize(view.memory.bytes()), PageBytes());
    all.push_back({{view.memory.data(), bytes}, view.file->get()});
  }
  std::erase_if(all, [](const FilePages& each) { return each.pages.empty(); });
  return all;
}

}  // namespace blockmap::client

#include "runtime/metrics/row_profile.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <numeric>

#include "base/files.h"
#include "base/log.h"
#include "base/status.h"
#include "base/text.h"
#include "runtime/metrics/locked_file.h"
#include "runtime/tensors/file_system.h"

namespace blockmap {
namespace {

// A counter covers the smallest block that the transpiler cuts by default, and so costs a large
// table of floats 0.2% to 0.4% of its size. A small table still gets the other number of them.
constexpr int64_t kCounterElements = 1024;
constexpr int64_t kMinCounters = 4096;

// A range ends once it has this part of the touches that all pservers, or this one, see of a table.
constexpr int64_t kRangesOfATable = 2048;
constexpr int64_t kMinRangesOfAPserver = 32;

absl::StatusOr<std::unique_ptr<LockedFile>> Lock(const std::filesystem::path& path) {
  if (std::error_code absent; std::filesystem::is_other(path, absent)) {
    return BadInput(Quote(path.string()), " is not a plain file; give --write-profile one");
  }
  return LockedFile::Open(path);
}

absl::StatusOr<std::string> ReadProfileText(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const std::string start, ReadFileStart(path, 4096));
  if (IsProfileOrEmpty(start)) return ReadFile(path);
  return BadInput(Quote(path.string()), " holds something other than a profile as pservers write ",
                  "it; give --write-profile another file");
}

absl::Status Replace(const std::filesystem::path& path, const ProfileEntry& entry) {
  ASSIGN_OR_RETURN(const std::unique_ptr<LockedFile> lock, Lock(path));
  ASSIGN_OR_RETURN(const std::string text, ReadProfileText(path));
  return WriteWhole(path, [&](const std::filesystem::path& partial) {
    return WriteFile(partial, WithEntry(text, entry));
  });
}

}  // namespace

absl::StatusOr<RowProfile> RowProfile::Open(const std::filesystem::path& path, const BlockMap& map,
                                            int pserver, const PserverArena& arena) {
  ASSIGN_OR_RETURN(const std::unique_ptr<LockedFile> lock, Lock(path));
  RETURN_IF_ERROR(ReadProfileText(path).status());
  return RowProfile(path, map, pserver, arena);
}

RowProfile::RowProfile(std::filesystem::path path, const BlockMap& map, int pserver,
                       const PserverArena& arena)
    : path_(std::move(path)), map_(&map), pserver_(pserver), arena_(&arena) {
  for (const OwnedBlock& owned : arena.blocks) {
    Counters& counters = counters_.emplace_back();
    const Variable& variable = *owned.variable;
    if ((!variable.push_rows && !variable.pull_rows) || owned.block->pserver != pserver) continue;
    const int64_t rows =
        variable.hashing
            ? 2 * owned.rows()
            : std::min(kCounterElements, variable.elements() / kMinCounters) / owned.row_elements;
    counters.shift = std::bit_width(static_cast<uint64_t>(rows / 2));
    counters.touches.resize(((owned.rows() - 1) >> counters.shift) + 1);
  }
}

void RowProfile::Count(int block, std::span<const int64_t> rows) {
  if (!is_counting()) return;
  auto& [shift, touches] = counters_[block];
  // A hashed table's ids are not rows, and its blocks have one counter each.
  if (touches.size() == 1) std::atomic_ref(touches[0]) += std::ssize(rows);
  if (touches.size() <= 1) return;
  for (const int64_t row : rows) ++std::atomic_ref(touches[row >> shift]);
}

void RowProfile::EndStep(int64_t trainers) {
  if (is_counting()) trainer_steps_ += trainers;
  const bool writes = is_due();
  ++steps_;
  if (writes) Write();
}

// Ranges have about as many touches each, so they are narrow wherever the table is hot.
ProfileEntry::Table RowProfile::Summarize(size_t first_block, size_t end_block) const {
  int64_t total = 0;
  for (size_t block = first_block; block < end_block; ++block) {
    total = std::reduce(counters_[block].touches.begin(), counters_[block].touches.end(), total);
  }
  const int64_t quota =
      total / std::max(kRangesOfATable / std::ssize(map_->pservers), kMinRangesOfAPserver);
  const OwnedBlock& any = arena_->blocks[first_block];
  ProfileEntry::Table table = {any.variable->name, any.variable->elements() / any.row_elements};
  for (size_t block = first_block; block < end_block; ++block) {
    const OwnedBlock& owned = arena_->blocks[block];
    const auto& [shift, touches] = counters_[block];
    for (int64_t counter = 0; counter < std::ssize(touches); ++counter) {
      const int64_t first = counter << shift;
      if (counter == 0 || table.ranges.back().touches + touches[counter] > quota) {
        table.ranges.push_back({.first_row = owned.first_row() + first});
      }
      table.ranges.back().rows += std::min(int64_t{1} << shift, owned.rows() - first);
      table.ranges.back().touches += touches[counter];
    }
  }
  return table;
}

ProfileEntry RowProfile::Entry() const {
  ProfileEntry entry = {map_->fingerprint, pserver_, trainer_steps_};
  const std::vector<OwnedBlock>& blocks = arena_->blocks;
  for (size_t first = 0, end = 0; first < blocks.size(); first = end) {
    while (end < blocks.size() && blocks[end].variable == blocks[first].variable) ++end;
    ProfileEntry::Table table = Summarize(first, end);
    if (!table.ranges.empty()) entry.tables.push_back(std::move(table));
  }
  return entry;
}

void RowProfile::Write() const {
  if (trainer_steps_ == 0 || path_.empty()) return;
  if (const absl::Status status = Replace(path_, Entry()); !status.ok()) {
    LogWarning(absl::StrCat("pserver ", pserver_), status.message());
  }
}

}  // namespace blockmap

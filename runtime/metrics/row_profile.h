// Counts the rows of a pserver's tables that trainers pull and push, for `transpile --profile`.
#pragma once

#include <bit>
#include <filesystem>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "plan/profile.h"
#include "runtime/memory/arenas.h"

namespace blockmap {

class RowProfile {
 public:
  // Makes the file if it is absent, and refuses one that holds anything but a profile. `map` and
  // `arena` must outlive the result.
  static absl::StatusOr<RowProfile> Open(const std::filesystem::path& path, const BlockMap& map,
                                         int pserver, const PserverArena& arena);

  // One without a file, for `blockmap resize`. It counts in few steps, and so costs next to
  // nothing.
  static RowProfile Sampling(const BlockMap& map, int pserver, const PserverArena& arena) {
    return {{}, map, pserver, arena};
  }

  // `rows` have been checked, and count from the start of the arena's block. Several threads may
  // call it at once, but not during the other calls.
  void Count(int block, std::span<const int64_t> rows);
  // Writes after steps 1, 2, 4 and so on, so that a job that is killed leaves most of its figures.
  void EndStep(int64_t trainers);
  // Whether the next of those calls writes.
  bool is_due() const {
    return !path_.empty() && std::has_single_bit(static_cast<uint64_t>(steps_ + 1));
  }
  // A failure is logged and no more, since the job is worth more than its profile.
  void Write() const;
  // This pserver's line of a profile. Empty before the first step.
  std::string Text() const { return trainer_steps_ == 0 ? "" : WithEntry("", Entry()); }

 private:
  // One for every 2^shift rows of a block.
  struct Counters {
    int shift = 0;
    std::vector<int64_t> touches;
  };

  RowProfile(std::filesystem::path path, const BlockMap& map, int pserver,
             const PserverArena& arena);
  bool is_counting() const {
    constexpr int64_t kStepsOfASample = 31;  // A prime, so that no cycle of a loop hides from it.
    return !path_.empty() || steps_ % kStepsOfASample == 0;
  }
  ProfileEntry::Table Summarize(size_t first_block, size_t end_block) const;
  ProfileEntry Entry() const;

  std::filesystem::path path_;
  const BlockMap* map_;
  int pserver_;
  const PserverArena* arena_;
  std::vector<Counters> counters_;  // By block. A dense variable's have none.
  int64_t steps_ = 0;
  int64_t trainer_steps_ = 0;
};

}  // namespace blockmap

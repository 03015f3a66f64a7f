// Knows which of a pserver's blocks can be saved as changes of its last checkpoint, and takes those
// changes. Its calls come from one thread, while the shard does not change unless they say so.
#pragma once

#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "runtime/checkpoint/chain.h"
#include "runtime/update/shard.h"

namespace blockmap::server {

class ShardChains {
 public:
  // `shard` must outlive it. A table of which it has under `min_bytes` is always saved whole.
  ShardChains(update::Shard& shard, int64_t min_bytes);

  // By block: whether it is a table's, and large enough for a chain.
  std::vector<bool> FindLargeBlocks() const;
  // Copies what has changed in each large block, unless that is most of it or over the room left.
  std::vector<checkpoint::ChangedBlock> TakeChanges(const std::vector<bool>& is_large,
                                                    int64_t& room_bytes);
  // From now on it notes the changes of these blocks.
  void Restart(const std::vector<bool>& is_large);

  // These three may be called while the shard changes. One of the first two follows each Restart,
  // unless the save has failed.
  void SetLoadedParent(const checkpoint::Source& loaded);
  void SetSavedParent(const std::filesystem::path& path, const checkpoint::Manifest& index);
  void ForgetParent() { parent_.reset(); }
  // The one that TakeChanges has found. Fails if another has taken its place.
  absl::StatusOr<checkpoint::Source> OpenParent() const;

 private:
  struct Parent {
    std::filesystem::path path;
    // One of these tells it from any other. A pserver that has saved it knows only its own files.
    std::string checksum;
    std::set<std::string> files;
  };

  int64_t BytesOfRow(int block) const;
  int64_t CountRows(int block) const;
  checkpoint::ChangedRows TakeRows(int block) const;

  update::Shard& shard_;
  const int64_t min_bytes_;
  std::vector<std::vector<update::Holding>> holdings_;  // By block.
  std::optional<Parent> parent_;                        // That the noted changes are of.
  Parent taken_parent_;
};

}  // namespace blockmap::server

// Notices that a growing hashed table is about to use up the memory of its process or machine.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "blockmap/block_map.h"

namespace blockmap::update {

class MemoryGuard {
 public:
  // `table` must outlive the guard. `max_resident_bytes` is a limit on the whole process.
  MemoryGuard(const Variable& table, std::optional<int64_t> max_resident_bytes)
      : table_(table), max_resident_bytes_(max_resident_bytes) {}

  void AddKeys(int64_t count) { added_keys_ += count; }
  // Fails if memory is short. Asking the system is slow, so this asks only after the table has
  // grown by some megabytes.
  absl::Status CheckIfDue();
  // Empty, but once after a check has found that the table is filling up.
  std::string TakeWarning();

  // Sets the memory of a checkpoint's snapshot, which does not count against the limit because it
  // is soon freed. Any thread may call this at any time.
  void set_snapshot_bytes(int64_t bytes) { snapshot_bytes_ = bytes; }

 private:
  const Variable& table_;
  const std::optional<int64_t> max_resident_bytes_;
  int64_t added_keys_ = 0;
  int64_t added_at_next_check_ = 0;
  bool is_filling_up_ = false;
  bool has_warned_ = false;
  std::atomic<int64_t> snapshot_bytes_ = 0;
};

}  // namespace blockmap::update

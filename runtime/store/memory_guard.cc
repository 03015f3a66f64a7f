#include "runtime/store/memory_guard.h"

#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "runtime/memory/usage.h"

namespace blockmap::update {
namespace {

constexpr int64_t kBytesBetweenChecks = int64_t{8} << 20;
// This much is left for other tables and pservers that grow meanwhile, and for a last checkpoint.
constexpr int64_t kMinAvailableBytes = int64_t{256} << 20;

}  // namespace

absl::Status MemoryGuard::CheckIfDue() {
  if (added_keys_ <= added_at_next_check_) return absl::OkStatus();
  added_at_next_check_ = added_keys_ + kBytesBetweenChecks / table_.hashing->key_bytes;
  // A snapshot is freed before its size is reset. Reading the size first therefore never counts a
  // snapshot against the limit.
  const int64_t snapshot = snapshot_bytes_;
  const bool is_over_limit =
      max_resident_bytes_ && ResidentBytes() - snapshot > *max_resident_bytes_;
  if (!is_over_limit && AvailableBytes() >= kMinAvailableBytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat(
      "the hashed table ", Quote(table_.name), " cannot grow, since ",
      is_over_limit ? "--pserver-memory is used up" : "the machine's memory is nearly used up",
      "; use more pservers, or give the table max_memory or evict_after"));
}

}  // namespace blockmap::update

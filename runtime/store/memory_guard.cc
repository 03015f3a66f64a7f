#include "runtime/store/memory_guard.h"

#include <utility>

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
  const bool has_grown = added_at_next_check_ > 0;
  added_at_next_check_ = added_keys_ + kBytesBetweenChecks / table_.hashing->key_bytes;
  // A snapshot is freed before its size is reset. Reading the size first therefore never counts a
  // snapshot against the limit.
  const int64_t snapshot = snapshot_bytes_;
  const int64_t used = ResidentBytes() - snapshot;
  const int64_t available = AvailableBytes();
  // A resize keeps a pserver's new blocks beside its old ones, so it must begin at about half.
  is_filling_up_ = has_grown && (used > available + snapshot ||
                                 (max_resident_bytes_ && used > *max_resident_bytes_ / 2));
  const bool is_over_limit = max_resident_bytes_ && used > *max_resident_bytes_;
  if (!is_over_limit && available >= kMinAvailableBytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat(
      "the hashed table ", Quote(table_.name), " cannot grow, since ",
      is_over_limit ? "--pserver-memory is used up" : "the machine's memory is nearly used up",
      "; use more pservers, which `blockmap resize` can add before it comes to this, or give the "
      "table max_memory or evict_after"));
}

std::string MemoryGuard::TakeWarning() {
  if (!is_filling_up_ || std::exchange(has_warned_, true)) return "";
  return absl::StrCat("the hashed table ", Quote(table_.name),
                      " is filling up, and this pserver has used half of its memory; in sync mode ",
                      "`blockmap resize JOB --pservers N` adds pservers to the running job, and ",
                      "needs the other half to do so");
}

}  // namespace blockmap::update

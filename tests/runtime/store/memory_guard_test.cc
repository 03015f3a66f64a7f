#include "runtime/store/memory_guard.h"

#include <gmock/gmock.h>

#include "runtime/memory/usage.h"

namespace blockmap::update {
namespace {

TEST(MemoryGuard, PointsToResizeOnceAGrowingTableHasUsedHalfOfTheMemory) {
  Variable table = {.name = "t"};
  table.hashing.emplace().key_bytes = 1 << 20;
  MemoryGuard guard(table, ResidentBytes() * 3 / 2);
  const auto warning_after_growth = [&] {
    guard.AddKeys(100);
    EXPECT_EQ(guard.CheckIfDue(), absl::OkStatus());
    return guard.TakeWarning();
  };
  EXPECT_EQ(warning_after_growth(), "") << "what is there at the first key is not the table's";
  EXPECT_THAT(warning_after_growth(), ::testing::HasSubstr("`blockmap resize JOB --pservers N`"));
  EXPECT_EQ(warning_after_growth(), "");
}

}  // namespace
}  // namespace blockmap::update

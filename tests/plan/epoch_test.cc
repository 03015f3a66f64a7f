#include "plan/epoch.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "plan/map_json.h"
#include "plan/plan.h"
#include "tests/report/sample_map.h"

namespace blockmap::test {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

TEST(MapInForce, IsTheMapWhileAllArePresent) {
  EXPECT_EQ(MapInForce(SampleMapWithReplicas(), {true, true, true}), SampleMapWithReplicas());
}

TEST(MapInForce, HandsEachBlockToItsFirstPresentOwner) {
  const BlockMap whole = SampleMapWithReplicas();
  const BlockMap map = MapInForce(whole, {false, true, true});
  const std::vector<Block>& blocks = map.variables[0].blocks;
  EXPECT_EQ(blocks[0].pserver, 1);
  EXPECT_THAT(blocks[0].replicas, IsEmpty());
  EXPECT_EQ(blocks[1], whole.variables[0].blocks[1]);
  EXPECT_EQ(map.persistables[3].pserver, 1);
  EXPECT_THAT(map.persistables[3].replicas, ElementsAre(2));
  EXPECT_THAT(map.pserver_memory_bytes, ElementsAre(0, 2648, 600));
  EXPECT_EQ(map.pservers, whole.pservers);
  EXPECT_EQ(map.fingerprint, PlanFingerprint(map));
  EXPECT_EQ(ParseBlockMap(BlockMapJson(map)).value(), map);
}

TEST(MapInForce, HasAnotherFingerprintEvenIfOnlyReplicasAreLost) {
  const BlockMap whole = SampleMapWithReplicas();
  EXPECT_NE(MapInForce(whole, {true, true, false}).fingerprint, PlanFingerprint(whole));
}

TEST(FindLostBlock, FindsOnlyABlockWhoseOwnersAreAllAbsent) {
  const BlockMap map = SampleMapWithReplicas();
  EXPECT_EQ(FindLostBlock(map, {false, true, false}), nullptr);
  EXPECT_EQ(FindLostBlock(map, {true, false, false}), &map.variables[0].blocks[1]);
  const BlockMap single = SampleMap();
  EXPECT_EQ(FindLostBlock(single, {true, true, false}), nullptr);
  EXPECT_EQ(FindLostBlock(single, {true, false, true}), &single.variables[0].blocks[1]);
}

}  // namespace
}  // namespace blockmap::test

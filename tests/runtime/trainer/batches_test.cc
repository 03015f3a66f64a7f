#include "runtime/trainer/batches.h"

#include <gmock/gmock.h>

#include <map>

#include "absl/strings/str_join.h"
#include "tests/support/refusal.h"

namespace blockmap {
namespace {

using testing::HasSubstr;

// A step's rows for each rank, as in "0 1|2; 3|".
std::string Listing(TrainerOptions options, int trainers, int64_t samples) {
  std::vector<std::string> steps(Batches(options, trainers, samples).steps());
  for (options.rank = 0; options.rank < trainers; ++options.rank) {
    for (size_t step = 0; step < steps.size(); ++step) {
      std::vector<int64_t> rows;
      Batches(options, trainers, samples).Rows(step, rows);
      absl::StrAppend(&steps[step], options.rank == 0 ? "" : "|", absl::StrJoin(rows, " "));
    }
  }
  return absl::StrJoin(steps, "; ");
}

TEST(Batches, RanksTakeConsecutivePartsAndTheLastBatchIsShort) {
  EXPECT_EQ(Listing({.batch_size = 5}, 3, 7), "0 1|2 3|4; 5|6|");
}

TEST(Batches, TheFirstLimitEndsTraining) {
  EXPECT_EQ(Listing({.batch_size = 2, .steps = 5}, 1, 3), "0 1; 2; 0 1; 2; 0 1");
  EXPECT_EQ(Listing({.batch_size = 2, .steps = 5, .epochs = 2}, 1, 3), "0 1; 2; 0 1; 2");
  EXPECT_EQ(Listing({.batch_size = 2, .steps = 1, .epochs = INT64_MAX}, 1, 3), "0 1");
  EXPECT_EQ(Listing({.batch_size = INT64_MAX}, 1, 3), "0 1 2");
  EXPECT_EQ(Listing({.batch_size = 2, .steps = 0}, 1, 3), "");
}

TEST(Batches, OwnDataIsTakenAtTheRanksShareOfTheBatch) {
  const TrainerOptions options = {.own_data = true, .batch_size = 5, .steps = 9, .epochs = 1};
  EXPECT_EQ(Listing(options, 2, 4), "0 1 2|0 1; 3|2 3");
  EXPECT_EQ(Listing(options, 2, 0), "");
}

TEST(Batches, AShuffleFollowsSeedAndEpochAndNotTheTrainerCount) {
  TrainerOptions options = {.batch_size = 12, .epochs = 2, .shuffle = true};
  const std::string one = Listing(options, 1, 12);
  std::string three = Listing(options, 3, 12);
  std::ranges::replace(three, '|', ' ');
  EXPECT_EQ(three, one);
  EXPECT_NE(one.substr(0, one.find(';')), one.substr(one.find(';') + 2));
  options.seed = 1;
  EXPECT_NE(Listing(options, 1, 12), one);
}

TEST(ShuffledIndex, IsAPermutation) {
  for (const int64_t count : {1, 2, 3, 15, 16, 17, 64, 1000}) {
    std::vector<int> hits(count);
    for (int64_t i = 0; i < count; ++i) ++hits.at(ShuffledIndex(i, count, count));
    EXPECT_THAT(hits, testing::Each(1)) << count;
  }
}

TEST(ShuffledIndex, MakesEveryPairOfNeighboursAboutAsLikely) {
  std::map<std::pair<int64_t, int64_t>, int> pairs;
  for (uint64_t key = 0; key < 20000; ++key) {
    ++pairs[{ShuffledIndex(0, 5, key), ShuffledIndex(1, 5, key)}];
  }
  EXPECT_EQ(pairs.size(), 20);
  for (const auto& [pair, count] : pairs) EXPECT_NEAR(count, 1000, 130);
}

TEST(RateChanges, AreOneRateOrAListBySteps) {
  EXPECT_EQ(ParseRateChanges("1e-2").value(), (std::vector<RateChange>{{0, 0.01}}));
  EXPECT_EQ(ParseRateChanges(" 0:0.1, 3: 0").value(), (std::vector<RateChange>{{0, 0.1}, {3, 0}}));
  for (const char* text : {"", "0,1", "0:0,1", "1:", "1:2:3", "1.5:1", "fast", "0:1,"}) {
    EXPECT_THAT(test::Refusal(ParseRateChanges(text)), HasSubstr("STEP:RATE")) << text;
  }
  for (const char* text : {"-1", "nan", "inf", "-1:1"}) {
    EXPECT_THAT(test::Refusal(ParseRateChanges(text)), HasSubstr("at least 0")) << text;
  }
  EXPECT_THAT(test::Refusal(ParseRateChanges("5:1,5:2")), HasSubstr("ascending"));
}

}  // namespace
}  // namespace blockmap

#include "runtime/client/row_batch.h"

#include <gtest/gtest.h>

#include <map>

#include "plan/keys.h"
#include "runtime/wire/frame.h"
#include "tests/support/random_models.h"

namespace blockmap::client {
namespace {

using Rows = std::map<int64_t, std::vector<float>>;

Rows RowsIn(const RowBatch& batch, const Variable& table) {
  Rows rows;
  const int64_t width = table.row_elements();
  for (const RowBatch::Part& part : batch.ids().parts()) {
    const Block& block = table.blocks[part.block];
    const float* values = wire::ItemsOf<float>(batch.ValuesOf(part)).data();
    for (const int64_t row : batch.ids().RowsOf(part)) {
      const int64_t id = block.offset_elements / width + row;
      EXPECT_LT(row, block.size_elements / width);
      EXPECT_TRUE(rows.empty() || id > rows.rbegin()->first);
      rows[id].assign(values, values + width);
      values += width;
    }
  }
  return rows;
}

TEST(RowBatch, AddsUpAndHandsBackTheRowsOfEachIdInTablesOfAnySize) {
  RowBatch pulled;
  RowBatch pushed;
  std::vector<std::byte> shared(400);
  for (int seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    test::Dice dice(seed);
    const int64_t half = dice.Size(40);
    const int64_t width = std::array{1, 3, 8, 16}[seed % 4];
    const Variable table = {
        .shape = {2 * half, width},
        .dtype = "float32",
        .blocks = {{.size_elements = half * width},
                   {.offset_elements = half * width, .size_elements = half * width}}};
    std::vector<int64_t> ids(dice.Size(9) - 1);
    std::vector<float> values;
    Rows sums;
    for (int64_t index = 0; index < std::ssize(ids); ++index) {
      ids[index] = index > 0 && dice.OneIn(2) ? ids[dice.Below(index)] : dice.Below(2 * half);
      sums[ids[index]].resize(width);
      for (float& sum : sums[ids[index]]) {
        sum += values.emplace_back(static_cast<float>(dice.Below(1000)) / 7);
      }
    }
    const std::span<std::byte> bytes = std::as_writable_bytes(std::span(values));
    std::vector<int64_t> pulled_ids = ids;
    if (dice.OneIn(2)) std::ranges::reverse(pulled_ids);
    ASSERT_TRUE(pulled.Sort(table, std::array{IdList(pulled_ids)}).ok());
    ASSERT_TRUE(pushed.Sort(table, std::array{IdList(ids)}, false, &pulled).ok());
    pushed.KeepValuesIn(shared);
    pushed.Merge(bytes.data());
    ASSERT_EQ(RowsIn(pushed, table), sums);
    pushed.Scatter(pushed.ids().slots(), bytes.data());
    for (size_t i = 0; i < values.size(); ++i)
      ASSERT_EQ(values[i], sums[ids[i / width]][i % width]);
  }
}

TEST(SortedIds, SortKeysWhoseCodesAgreeInTheirLeadingBits) {
  const Variable table = {.shape = {Hashing::kShards, 1},
                          .dtype = "float32",
                          .blocks = {{.size_elements = Hashing::kShards}},
                          .hashing = Hashing()};
  for (const int64_t count : {3, 3000}) {
    std::vector<int64_t> keys;
    for (int64_t code = count; code > 0; --code) keys.push_back(KeyOfCode(code));
    SortedIds sorted;
    ASSERT_TRUE(sorted.Sort(table, std::array{IdList(keys), IdList(keys)}).ok());
    std::vector<int64_t> distinct(sorted.distinct_count());
    sorted.WriteDistinct(distinct.data());
    EXPECT_EQ(distinct, std::vector(keys.rbegin(), keys.rend()));
    EXPECT_EQ(sorted.SlotsOf(1).front(), count - 1);
    EXPECT_EQ(sorted.FindList(keys, std::array{size_t{0}}), 1);
  }
}

}  // namespace
}  // namespace blockmap::client

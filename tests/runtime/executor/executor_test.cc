#include "runtime/executor/executor.h"

#include <gmock/gmock.h>

#include <cmath>
#include <random>

#include "base/log.h"
#include "base/status.h"
#include "runtime/executor/elements.h"

namespace blockmap {
namespace {

using proto::VarType;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

class Executor : public testing::Test {
 protected:
  Tensor& Set(const std::string& name, const Shape& shape, const std::vector<double>& values,
              DataType dtype = VarType::FP32) {
    Tensor& tensor = scope_[name];
    tensor.Resize(dtype, shape);
    CHECK_EQ(tensor.elements(), std::ssize(values));
    CHECK(
        ConvertElements(VarType::FP64, values.data(), dtype, tensor.data<void>(), tensor.elements())
            .ok());
    return tensor;
  }

  void SetRows(const std::string& name, const Shape& ids, const std::vector<double>& values) {
    Tensor& tensor = Set(name, {std::ssize(ids), std::ssize(values) / std::ssize(ids)}, values);
    tensor.is_sparse = true;
    tensor.row_ids = ids;
  }

  std::vector<double> Get(const std::string& name) {
    Tensor wide;
    EXPECT_TRUE(Convert(scope_[name], VarType::FP64, wide).ok());
    return {wide.data<double>(), wide.data<double>() + wide.elements()};
  }

  // The failure's message, or "".
  std::string Run(const Op& op, uint64_t seed = 0) {
    const absl::StatusOr<BoundOp> bound = BindOp(program_, op, seed, scope_);
    return std::string((bound.ok() ? (*bound)() : bound.status()).message());
  }

  std::vector<double> Draw(const char* type, int64_t count, std::vector<Attr> attrs,
                           uint64_t seed = 0, const std::string& name = "w") {
    attrs.push_back(LongsAttr("shape", Shape{count}));
    EXPECT_EQ(Run({type, {}, {{"Out", {name}}}, attrs}, seed), "");
    return Get(name);
  }

  Program program_ = EmptyProgramLike({});
  Scope scope_;
};

std::pair<double, double> MeanAndDeviation(const std::vector<double>& values) {
  double sum = 0;
  double squares = 0;
  for (const double value : values) {
    sum += value;
    squares += value * value;
  }
  const double mean = sum / values.size();
  return {mean, std::sqrt(squares / values.size() - mean * mean)};
}

TEST_F(Executor, RandomValuesFollowFromSeedVariableAndElement) {
  for (const char* type : {"uniform_random", "gaussian_random", "truncated_gaussian_random"}) {
    const std::vector<double> whole = Draw(type, 10, {}, 7);
    const std::vector<Attr> block = {StringAttr("blockmap_variable", "w"),
                                     LongAttr("blockmap_offset", 6)};
    EXPECT_EQ(Draw(type, 4, block, 7, "w.block1"), std::vector(whole.begin() + 6, whole.end()));
    EXPECT_NE(Draw(type, 10, {}, 8), whole);
    EXPECT_NE(Draw(type, 10, {}, 7, "v"), whole);
    EXPECT_EQ(Draw(type, 10, {IntAttr("seed", 7)}, 8), whole);
  }
}

TEST_F(Executor, RandomValuesHaveTheirDistributions) {
  const auto expect = [](const std::vector<double>& values, double mean, double deviation) {
    EXPECT_NEAR(MeanAndDeviation(values).first, mean, 0.03 * deviation);
    EXPECT_NEAR(MeanAndDeviation(values).second, deviation, 0.02 * deviation);
  };
  const std::vector<Attr> normal = {FloatAttr("mean", 3), FloatAttr("std", 2)};
  expect(Draw("uniform_random", 20000, {FloatAttr("min", 1), FloatAttr("max", 3)}), 2, 0.57735);
  expect(Draw("gaussian_random", 20000, normal), 3, 2);
  const std::vector<double> truncated = Draw("truncated_gaussian_random", 20000, normal);
  expect(truncated, 3, 2 * 0.87963);
  EXPECT_THAT(truncated, Each(testing::AllOf(testing::Ge(-1), testing::Le(7))));
}

TEST_F(Executor, UniformValuesMayHaveADiagonal) {
  const auto attrs = [](int count) {
    return std::vector{FloatAttr("min", 2), FloatAttr("max", 2), IntAttr("diag_num", count),
                       IntAttr("diag_step", 3), FloatAttr("diag_val", 7)};
  };
  EXPECT_THAT(Draw("uniform_random", 9, attrs(3)), ElementsAre(7, 2, 2, 2, 7, 2, 2, 2, 7));
  Op beyond = {"uniform_random", {}, {{"Out", {"w"}}}, attrs(3)};
  beyond.SetAttr(LongsAttr("shape", Shape{8}));
  EXPECT_THAT(Run(beyond), HasSubstr("reach beyond [8]"));
}

// The numbers are those of Paddle 2.6.2 and 3.3.1.
TEST_F(Executor, PositiveWeightsActAsInTheProgramsRelease) {
  Set("x", {4}, {-2, -0.5, 2, 1});
  Set("label", {4}, {1, 0.3, 0.3, 0});
  Set("weights", {4}, {3, 3, 3, 3});
  Set("dy", {4}, {1, 1, 1, 1});
  const auto expect = [&](bool is_paddle3, const std::vector<double>& losses,
                          const std::vector<double>& slopes) {
    Op op = {"sigmoid_cross_entropy_with_logits",
             {{"X", {"x"}}, {"Label", {"label"}}, {"pos_weight", {"weights"}}},
             {{"Out", {"y"}}, {"X@GRAD", {"dx"}}},
             {BoolAttr("blockmap_weighs_softplus", is_paddle3)}};
    EXPECT_EQ(Run(op), "");
    EXPECT_THAT(Get("y"), testing::Pointwise(testing::DoubleNear(2e-6), losses));
    op.type += "_grad";
    op.SetInputs("Out@GRAD", {"dy"});
    EXPECT_EQ(Run(op), "");
    EXPECT_THAT(Get("dx"), testing::Pointwise(testing::DoubleNear(2e-6), slopes));
  };
  expect(false, {2.380784, 1.572231, 1.780784, 1.939785},
         {-0.642391, 0.832622, 2.342391, 2.193176});
  expect(true, {6.380784, 2.572231, 1.780784, 1.939785},
         {-2.642391, -1.167378, 0.342391, 0.193176});
}

TEST_F(Executor, DropoutDrawsAnewInEachStepAndItsGradientUsesTheSameMask) {
  Set("x", {4000}, std::vector<double>(4000, 3));
  const std::vector<Attr> attrs = {FloatAttr("dropout_prob", 0.25),
                                   StringAttr("dropout_implementation", "upscale_in_train")};
  const Op op = {"dropout", {{"X", {"x"}}}, {{"Out", {"y"}}, {"Mask", {"mask"}}}, attrs};
  const BoundOp dropout = BindOp(program_, op, 0, scope_).value();
  ASSERT_TRUE(dropout().ok());
  const std::vector<double> first = Get("y");
  EXPECT_THAT(first, Each(testing::AnyOf(0, 4)));
  EXPECT_NEAR(std::ranges::count(first, 0), 1000, 100);
  EXPECT_EQ(
      Run({"dropout_grad", {{"Out@GRAD", {"x"}}, {"Mask", {"mask"}}}, {{"X@GRAD", {"dx"}}}, attrs}),
      "");
  EXPECT_EQ(Get("dx"), first);
  ASSERT_TRUE(dropout().ok());
  EXPECT_EQ(Get("y"), first);
  StepNumberIn(scope_).set_scalar(1);
  ASSERT_TRUE(dropout().ok());
  EXPECT_NE(Get("y"), first);
}

TEST_F(Executor, ASparseGradientHasEachIdOnceAndKeepsItsPaddingRow) {
  Set("table", {9, 1}, std::vector<double>(9));
  Set("ids", {4}, {7, 2, 7, 0}, VarType::INT64);
  Set("dy", {4, 1}, {1, 2, 4, 8});
  EXPECT_EQ(Run({"lookup_table_v2_grad",
                 {{"W", {"table"}}, {"Ids", {"ids"}}, {"Out@GRAD", {"dy"}}},
                 {{"W@GRAD", {"grad"}}},
                 {BoolAttr("is_sparse", true), LongAttr("padding_idx", 2)}}),
            "");
  EXPECT_THAT(scope_["grad"].row_ids, ElementsAre(7, 2, 0));
  EXPECT_THAT(Get("grad"), ElementsAre(5, 2, 8));
}

TEST_F(Executor, ASumOfRowsIsRowsUnlessATermIsDense) {
  SetRows("a", {2, 0}, {1, 2});
  SetRows("b", {1, 2}, {4, 8});
  Set("dense", {3, 1}, {10, 20, 30});
  EXPECT_EQ(Run({"sum", {{"X", {"a", "b", "dense"}}}, {{"Out", {"out"}}}}), "");
  EXPECT_FALSE(scope_["out"].is_sparse);
  EXPECT_THAT(Get("out"), ElementsAre(12, 24, 39));
  EXPECT_EQ(Run({"sum", {{"X", {"a", "b"}}}, {{"Out", {"a"}}}}), "");
  EXPECT_THAT(scope_["a"].row_ids, ElementsAre(2, 0, 1));
  EXPECT_THAT(Get("a"), ElementsAre(9, 2, 4));
}

TEST_F(Executor, ReductionsAddToOneTotal) {
  Set("a", {2}, {3, 4});
  SetRows("b", {5}, {1, 2});
  for (const char* name : {"a", "b"}) {
    EXPECT_EQ(Run({"blockmap_reduce",
                   {{"X", {name}}},
                   {{"Out", {"total"}}},
                   {BoolAttr("squared", true)}}),
              "");
  }
  EXPECT_THAT(Get("total"), ElementsAre(30));
}

TEST_F(Executor, AConditionalBlockRunsOnlyIfItsConditionHolds) {
  const int block = program_.AddBlock(0);
  program_.blocks[block].ops = {{"increment", {{"X", {"count"}}}, {{"Out", {"count"}}}}};
  Set("count", {1}, {5}, VarType::INT64);
  for (const double condition : {0, 1, 0}) {
    Set("go", {1}, {condition}, VarType::BOOL);
    EXPECT_EQ(Run({"conditional_block",
                   {{"Cond", {"go"}}},
                   {{"Out", {"count"}}},
                   {BlockAttr("sub_block", block), BoolAttr("is_scalar_condition", true)}}),
              "");
  }
  EXPECT_THAT(Get("count"), ElementsAre(6));
}

TEST_F(Executor, MissingOpsAreFoundInSubBlocksToo) {
  const int block = program_.AddBlock(0);
  program_.blocks[block].ops = {{"relu"}, {"conv2d"}};
  std::set<std::string> missing;
  AddMissingOps(program_, {.type = "while", .attrs = {BlockAttr("sub_block", block)}}, missing);
  EXPECT_THAT(missing, ElementsAre("conv2d", "while"));
}

TEST_F(Executor, WhatIsNotImplementedIsRefusedByName) {
  const std::vector<Slot> out = {{"Out", {"out"}}};
  const std::vector<Slot> xy = {{"X", {"x"}}, {"Y", {"x"}}};
  EXPECT_THAT(Run({"mul", xy, out, {BoolAttr("force_fp32_output", true)}}),
              HasSubstr("its attribute 'force_fp32_output' is not implemented"));
  EXPECT_THAT(Run({"matmul", xy, out, {IntAttr("head_number", 2)}}), HasSubstr("'head_number'"));
  EXPECT_THAT(Run({"sigmoid_cross_entropy_with_logits",
                   {{"X", {"x"}}, {"Label", {"x"}}, {"pos_weight", {"x"}}},
                   out}),
              HasSubstr("'pos_weight' does depends on Paddle's release"));
  EXPECT_THAT(Run({"relu", xy, out}), HasSubstr("its input 'Y' is not implemented"));
  EXPECT_THAT(Run({"lookup_table",
                   {{"W", {"x"}}, {"Ids", {"x"}}},
                   out,
                   {StringAttr("entry", "count_filter_entry:10")}}),
              HasSubstr("'entry'"));
  for (const char* side : {"in_dtype", "out_dtype"}) {
    EXPECT_THAT(Run({"cast", {{"X", {"x"}}}, out, {IntAttr(side, VarType::FP16)}}),
                HasSubstr("is float16, which is not implemented"));
  }
}

TEST_F(Executor, AFailureNamesTheOpAndItsInputs) {
  Set("table", {3, 1}, {1, 2, 3});
  Set("ids", {1}, {4294967298}, VarType::INT64);
  EXPECT_EQ(Run({"lookup_table_v2", {{"W", {"table"}}, {"Ids", {"ids"}}}, {{"Out", {"out"}}}}),
            "op 'lookup_table_v2' for 'out': id 4294967298 is outside its table of 3 rows "
            "(inputs: 'table' float32 [3, 1], 'ids' int64 [1])");
}

// Parameters and gradients lie wherever the client puts them.
TEST_F(Executor, ProductsHaveTheSameBitsAtAnyAddress) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  for (int trial = 0; trial < 300; ++trial) {
    const auto size = [&] { return static_cast<int64_t>(1 + random() % (2 << random() % 6)); };
    const int64_t m = size(), k = size(), n = size();
    const bool flip_x = random() % 2 == 0, flip_y = random() % 2 == 0;
    const std::vector<std::pair<const char*, Shape>> tensors = {
        {"x", flip_x ? Shape{k, m} : Shape{m, k}},
        {"y", flip_y ? Shape{n, k} : Shape{k, n}},
        {"out", {m, n}}};
    std::vector<float> values(m * k + k * n + m * n);
    for (float& value : values) value = normal(random);
    std::vector<double> first;
    for (int shift = 0; shift < 4; ++shift) {
      std::vector<float> memory(shift);
      memory.insert(memory.end(), values.begin(), values.end());
      float* next = memory.data() + shift;
      for (const auto& [name, shape] : tensors) {
        scope_[name].Borrow(std::exchange(next, next + shape[0] * shape[1]), VarType::FP32, shape);
      }
      ASSERT_EQ(Run({"matmul_v2",
                     {{"X", {"x"}}, {"Y", {"y"}}},
                     {{"Out", {"out"}}},
                     {BoolAttr("trans_x", flip_x), BoolAttr("trans_y", flip_y)}}),
                "");
      if (shift == 0) first = Get("out");
      ASSERT_EQ(Get("out"), first) << m << " x " << k << " x " << n;
    }
  }
}

}  // namespace
}  // namespace blockmap

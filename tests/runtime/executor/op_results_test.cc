// Holds each op and its gradient against what Paddle gave (make_op_results.py), and against itself.
#include <gmock/gmock.h>

#include <cmath>
#include <map>
#include <numeric>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "plan/codec/codec.h"
#include "runtime/executor/elements.h"
#include "runtime/executor/executor.h"
#include "runtime/tensors/safetensors.h"
#include "tests/support/locations.h"
#include "transpiler/passes/passes.h"

namespace blockmap {
namespace {

using proto::VarType;

struct OpCase {
  Program program;
  std::map<std::string, StoredTensor> inputs;
  std::map<std::string, StoredTensor> outputs;
};

void Load(const StoredTensor& stored, Tensor& tensor) {
  tensor.Resize(stored.dtype, stored.shape);
  std::ranges::copy(stored.bytes, tensor.data<std::byte>());
}

std::vector<double> Values(const Tensor& tensor) {
  Tensor wide;
  EXPECT_TRUE(Convert(tensor, VarType::FP64, wide).ok());
  return {wide.data<double>(), wide.data<double>() + wide.elements()};
}

class BoundCase {
 public:
  // Float64 inputs become `dtype`.
  explicit BoundCase(const OpCase& op_case, DataType dtype = VarType::FP64) {
    for (const auto& [name, stored] : op_case.inputs) {
      Tensor given;
      Load(stored, given);
      EXPECT_TRUE(
          Convert(given, stored.dtype == VarType::FP64 ? dtype : stored.dtype, scope[name]).ok());
    }
    for (const Op& op : op_case.program.top().ops) {
      absl::StatusOr<BoundOp> bound = BindOp(op_case.program, op, 0, scope);
      EXPECT_EQ(bound.status(), absl::OkStatus());
      if (bound.ok()) ops_.push_back(*bound);
    }
  }

  void Run() const {
    for (const BoundOp& op : ops_) ASSERT_EQ(op(), absl::OkStatus());
  }

  Scope scope;

 private:
  std::vector<BoundOp> ops_;
};

class OpResults : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    const std::string path = "tests/runtime/executor/op_results_" + GetParam() + ".safetensors";
    file_ = TensorFile::Open(test::SourcePath(path)).value();
    for (const auto& [key, stored] : file_.tensors()) {
      const std::vector<std::string> parts = absl::StrSplit(key, '/');
      OpCase& op_case = cases_[parts[0]];
      if (parts[1] == "program") {
        const auto* bytes = reinterpret_cast<const char*>(stored.bytes.data());
        op_case.program = ParseProgram({bytes, stored.bytes.size()}).value();
      } else {
        (parts[1] == "in" ? op_case.inputs : op_case.outputs)[parts[2]] = stored;
      }
    }
    ASSERT_GT(cases_.size(), 100);
  }

  void ExpectPaddlesResults(DataType dtype) {
    for (auto& [name, op_case] : cases_) {
      StateLossMaths(op_case.program);
      BoundCase bound(op_case, dtype);
      // The second run finds the first one's results in its outputs.
      bound.Run();
      bound.Run();
      for (const auto& [output, stored] : op_case.outputs) {
        SCOPED_TRACE(absl::StrCat(name, " ", output));
        Tensor paddles;
        Load(stored, paddles);
        const Tensor& ours = bound.scope[output];
        EXPECT_EQ(ours.dtype(), stored.dtype == VarType::FP64 ? dtype : stored.dtype);
        EXPECT_EQ(ours.shape(), stored.shape);
        const std::vector<double> wanted = Values(paddles);
        const std::vector<double> got = Values(ours);
        const double tolerance = ours.dtype() == VarType::FP64 ? 1e-12 : 1e-5;
        for (size_t i = 0; i < std::min(got.size(), wanted.size()); ++i) {
          EXPECT_NEAR(got[i], wanted[i], tolerance * (1 + std::abs(wanted[i]))) << "at " << i;
        }
      }
    }
  }

  TensorFile file_;
  std::map<std::string, OpCase> cases_;
};

TEST_P(OpResults, EqualPaddlesInFloat64) { ExpectPaddlesResults(VarType::FP64); }

TEST_P(OpResults, EqualPaddlesInFloat32) { ExpectPaddlesResults(VarType::FP32); }

TEST_P(OpResults, GradientsEqualFiniteDifferences) {
  constexpr double kNudge = 1e-6;
  int checked = 0;
  for (const auto& [name, op_case] : cases_) {
    for (const auto& [input, stored] : op_case.inputs) {
      if (stored.dtype != VarType::FP64 || !op_case.outputs.contains(input + "@GRAD")) continue;
      BoundCase bound(op_case);
      bound.Run();
      const std::vector<double> gradient = Values(bound.scope[input + "@GRAD"]);
      const std::vector<double> seed = Values(bound.scope["seed"]);
      for (size_t i = 0; i < gradient.size(); ++i, ++checked) {
        double& element = bound.scope[input].data<double>()[i];
        const auto loss_at = [&](double value) {
          const double old = std::exchange(element, value);
          bound.Run();
          element = old;
          return std::inner_product(seed.begin(), seed.end(), bound.scope["result0"].data<double>(),
                                    0.0);
        };
        const double slope = (loss_at(element + kNudge) - loss_at(element - kNudge)) / (2 * kNudge);
        EXPECT_NEAR(gradient[i], slope, 1e-6 * (1 + std::abs(slope)))
            << name << " " << input << " at " << i;
      }
    }
  }
  EXPECT_GT(checked, 1000);
}

// Programs are the user's, and may be wrong. Under sanitizers this also shows bad accesses.
TEST_P(OpResults, InputsOfOtherShapesAreRefusedOrServed) {
  int refused = 0;
  for (const auto& [name, op_case] : cases_) {
    for (const auto& [input, stored] : op_case.inputs) {
      for (const Shape& shape : std::vector<Shape>{{}, {0}, {1}, {7}, {2, 0}, {3, 1}, {5, 7, 2}}) {
        Scope scope;
        for (const auto& [other, values] : op_case.inputs) Load(values, scope[other]);
        scope[input].Resize(stored.dtype, shape);
        scope[input].SetToZero();
        for (const Op& op : op_case.program.top().ops) {
          const absl::Status status = BindOp(op_case.program, op, 0, scope).value()();
          if (status.ok()) continue;
          ++refused;
          EXPECT_TRUE(absl::IsInvalidArgument(status)) << name << ": " << status;
          EXPECT_TRUE(absl::StartsWith(status.message(), "op '" + op.type + "'")) << status;
        }
      }
    }
  }
  EXPECT_GT(refused, 1000);
}

INSTANTIATE_TEST_SUITE_P(Paddle, OpResults, testing::Values("v1", "v2"),
                         [](const auto& era) { return era.param; });

}  // namespace
}  // namespace blockmap

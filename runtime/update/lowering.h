// Turns one op on a block into instructions.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "plan/keys.h"
#include "runtime/executor/tensor.h"
#include "runtime/update/block_builder.h"

namespace blockmap::update {

// A number that is an attribute, or a one-element tensor that other ops write.
struct Number {
  double operator()() const { return tensor != nullptr ? tensor->scalar() : fixed; }

  double fixed = 0;
  const Tensor* tensor = nullptr;
};

// Evaluated in each step at the op's place in the program, although the instruction runs later.
using Formula = std::function<Constants()>;

// The op that is being lowered, and the values that its names stand for. After Refuse the methods
// return harmless values, so that a lowering need not check each call.
class Lowering {
 public:
  using Value = BlockBuilder::Value;
  using Reach = BlockBuilder::Reach;

  virtual ~Lowering() = default;

  virtual const Op& op() const = 0;
  virtual BlockBuilder& builder() = 0;
  virtual void Refuse(const std::string& reason) = 0;

  virtual bool IsNumber(const std::string& name) const = 0;
  virtual Number NumberNamed(const std::string& name) = 0;
  // A single number is broadcast to the block's shape.
  virtual Value ValueNamed(const std::string& name) = 0;
  virtual void Assign(const std::string& name, Value value) = 0;
  virtual void Emit(kernels::Opcode opcode, std::initializer_list<Value> operands, Reach reach,
                    Formula constants) = 0;

  Value Input(absl::string_view slot) { return ValueNamed(op().Input(slot)); }
  Number Scalar(absl::string_view slot) { return NumberNamed(op().Input(slot)); }
  Number Rate() {
    const bool has_its_own = op().FindAttr(kOwnRateAttribute) != nullptr;
    return has_its_own ? Number{op().GetFloat(kOwnRateAttribute)} : Scalar("LearningRate");
  }
  // The tensor in `slot` if there is one, else the attribute.
  Number Setting(absl::string_view attribute, double otherwise, absl::string_view slot = "") {
    return op().Input(slot).empty() ? Number{op().GetFloat(attribute, otherwise)} : Scalar(slot);
  }
  Reach ReachOf(Value value) {
    return builder().by_rows(value) ? Reach::kSentRows : Reach::kAllRows;
  }
};

using LoweringTable = absl::flat_hash_map<absl::string_view, std::function<void(Lowering&)>>;

void AddElementOps(LoweringTable& table);
void AddOptimizers(LoweringTable& table);

}  // namespace blockmap::update

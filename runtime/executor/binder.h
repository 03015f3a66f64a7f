// What an op's implementation uses to look up its tensors and attributes.
#pragma once

#include <deque>
#include <functional>
#include <initializer_list>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/status.h"
#include "runtime/executor/elements.h"
#include "runtime/executor/tensor.h"

namespace blockmap {

// Computes an op's outputs. It runs only once its inputs are as the binder was told, and no output
// is also an input. A failure gives the bare cause, to which the op and its inputs are added.
using Kernel = std::function<absl::Status()>;

// Without these, an input must be there, have a value, be dense and be of the others' type.
enum InputRule : unsigned {
  kOptional = 1,  // Null if the op has none.
  kOwnType = 2,
  kMaybeRows = 4,
  kMaybeUnset = 8,
  kOneElement = 16,
};

// The tensors of one bound op.
struct Operands {
  struct Input {
    std::string name;
    const Tensor* tensor;
    unsigned rules;
  };
  // The kernel writes `written`, which is `tensor` unless the op also reads that.
  struct Output {
    Tensor* tensor;
    Tensor* written;
  };
  std::vector<Input> inputs;
  std::vector<Output> outputs;
  std::deque<Tensor> scratch;
};

// A number that is an attribute, unless an input gives it.
struct NumberArgument {
  double attribute = 0;
  const Tensor* input = nullptr;

  double get() const { return input != nullptr ? input->scalar() : attribute; }
};

// Likewise a list of integers, which one input may give whole, or one input for each.
struct ListArgument {
  std::vector<int64_t> attribute;
  std::vector<const Tensor*> inputs;

  absl::Status Get(std::vector<int64_t>& values) const;
};

// Remembers what was asked for, so that an input or attribute which the implementation does not
// know is refused. After a refusal the getters still return something, and Finish says why.
class Binder {
 public:
  Binder(const Program& program, const Op& op, uint64_t seed, Scope& scope, Operands& operands)
      : program_(program), op_(op), seed_(seed), scope_(scope), operands_(operands) {}

  const Op& op() const { return op_; }
  uint64_t seed() const { return seed_; }
  Scope& scope() const { return scope_; }

  bool HasInput(absl::string_view slot) const { return !op_.Inputs(slot).empty(); }
  const Tensor* Input(absl::string_view slot, unsigned rules = 0);
  std::vector<const Tensor*> Inputs(absl::string_view slot, unsigned rules = 0);
  // Scratch if nothing needs the output.
  Tensor* Output(absl::string_view slot);
  // Null for an output that nothing needs.
  Tensor* OptionalOutput(absl::string_view slot);
  std::vector<Tensor*> OptionalOutputs(absl::string_view slot);
  Tensor* Scratch() { return &operands_.scratch.emplace_back(); }
  // Null if the program does not declare it.
  const Var* DeclaredOutput(absl::string_view slot) const;
  // A full reduction is 0-d since Paddle 2.5 and [1] before. The output's declaration says which.
  Shape ScalarShape(absl::string_view output_slot) const;

  const proto::AttrDesc* Attribute(absl::string_view name);
  int64_t Int(absl::string_view name, int64_t otherwise);
  double Float(absl::string_view name, double otherwise);
  bool Bool(absl::string_view name, bool otherwise);
  std::string String(absl::string_view name);
  std::vector<int64_t> Ints(absl::string_view name);
  // Nothing if the attribute is absent or -1.
  std::optional<DataType> Type(absl::string_view name);
  NumberArgument Number(absl::string_view name, double otherwise, absl::string_view slot);
  // The first of `slots` that the op has counts.
  ListArgument List(absl::string_view name, std::initializer_list<absl::string_view> slots);
  // Inputs and attributes that cannot change this op's result.
  void Ignore(std::initializer_list<absl::string_view> names);

  // The ops of the block that attribute `name` gives, as one kernel.
  Kernel SubBlock(absl::string_view name);

  void Refuse(absl::Status why) { status_.Update(std::move(why)); }
  absl::Status Finish();

 private:
  const Program& program_;
  const Op& op_;
  uint64_t seed_;
  Scope& scope_;
  Operands& operands_;
  std::vector<absl::string_view> known_;
  absl::Status status_;
};

using OpTable = absl::flat_hash_map<absl::string_view, Kernel (*)(Binder&)>;

}  // namespace blockmap

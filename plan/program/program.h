// A Paddle program as plain values that passes copy, move and edit.
//
// Decoded protobuf messages take some 350 bytes an attribute, too much for a program of a million
// ops. So attributes and variable types are immutable and shared, each with the bytes that it was
// read from. That also keeps every field that our schema does not know.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/string_view.h"
#include "proto/program.pb.h"

namespace blockmap {

namespace pir {
struct Source;
}  // namespace pir

// An immutable message with its wire form. Copies are cheap and share both.
template <typename Message>
class Encoded {
 public:
  explicit Encoded(Message message) {
    std::string bytes = message.SerializeAsString();
    forms_ = std::make_shared<const Forms>(Forms{std::move(message), std::move(bytes)});
  }
  const Message& operator*() const { return forms_->message; }
  const Message* operator->() const { return &forms_->message; }
  const std::string& bytes() const { return forms_->bytes; }

 private:
  struct Forms {
    Message message;
    std::string bytes;
  };
  std::shared_ptr<const Forms> forms_;
};

using Attr = Encoded<proto::AttrDesc>;
using DataType = proto::VarType::Type;
using VarKind = proto::VarType::Type;
using Shape = std::vector<int64_t>;

// Stands in a slot for an output that nothing needs.
inline constexpr absl::string_view kEmptyName = "@EMPTY@";

struct Slot {
  std::string name;
  std::vector<std::string> args;
  std::string other_fields;  // In wire form.
};

struct Op {
  std::string type;
  std::vector<Slot> inputs;
  std::vector<Slot> outputs;
  std::vector<Attr> attrs;
  std::string other_fields;  // In wire form.
  int pir_op = -1;           // The index of the op of PIR that it was raised from, if any.

  // A missing slot reads as an empty one.
  std::span<const std::string> Inputs(absl::string_view slot) const;
  std::span<const std::string> Outputs(absl::string_view slot) const;
  // The slot's first argument, or "".
  const std::string& Input(absl::string_view slot) const;
  const std::string& Output(absl::string_view slot) const;
  void SetInputs(absl::string_view slot, std::vector<std::string> args);
  void SetOutputs(absl::string_view slot, std::vector<std::string> args);
  void RemoveOutputs(absl::string_view slot);

  // The getters accept every type that some era has used for such a value: INT or LONG, INTS or
  // LONGS, FLOAT, FLOAT64 or SCALAR. An attribute that is absent gives `otherwise`, or nothing.
  const proto::AttrDesc* FindAttr(absl::string_view name) const;
  int64_t GetInt(absl::string_view name, int64_t otherwise = 0) const;
  double GetFloat(absl::string_view name, double otherwise = 0) const;
  bool GetBool(absl::string_view name, bool otherwise = false) const;
  std::string GetString(absl::string_view name) const;
  std::vector<int64_t> GetInts(absl::string_view name) const;
  std::vector<std::string> GetStrings(absl::string_view name) const;
  void SetAttr(Attr attr);

  // The indexes of the blocks that the op's attributes name.
  std::vector<int> SubBlocks() const;
};

// Calls `visit` with every variable name in `slots`, which it may edit if `slots` is not const.
template <typename Slots, typename Visit>
void ForEachArg(Slots& slots, const Visit& visit) {
  for (auto& slot : slots) {
    for (auto& arg : slot.args) {
      if (arg != kEmptyName) visit(arg);
    }
  }
}

Attr IntAttr(absl::string_view name, int32_t value);
Attr LongAttr(absl::string_view name, int64_t value);
Attr FloatAttr(absl::string_view name, float value);
Attr DoubleAttr(absl::string_view name, double value);
Attr BoolAttr(absl::string_view name, bool value);
Attr StringAttr(absl::string_view name, absl::string_view value);
Attr IntsAttr(absl::string_view name, std::span<const int32_t> values);
Attr LongsAttr(absl::string_view name, std::span<const int64_t> values);
Attr StringsAttr(absl::string_view name, std::span<const std::string> values);
Attr BlockAttr(absl::string_view name, int32_t block);
Attr BlocksAttr(absl::string_view name, std::span<const int32_t> blocks);

struct Var {
  std::string name;
  Encoded<proto::VarDesc> desc;  // Everything but the name.

  VarKind kind() const { return desc->type().type(); }
  bool persistable() const { return desc->persistable(); }
  // A dense tensor, or selected rows of one. Only these have a type and a shape.
  bool is_tensor() const;
  bool is_sparse() const { return kind() == proto::VarType::SELECTED_ROWS; }
  DataType dtype() const;
  std::span<const int64_t> shape() const;

  // The same declaration with one thing changed.
  Var WithName(std::string new_name) const { return {std::move(new_name), desc}; }
  Var WithShape(std::span<const int64_t> new_shape) const;
  Var WithPersistable(bool value) const;
};

Var TensorVar(std::string name, DataType dtype, std::span<const int64_t> shape,
              VarKind kind = proto::VarType::LOD_TENSOR);

// Paddle's BlockDesc: a scope of variables and a list of ops. Not a block of the block map.
struct OpBlock {
  proto::BlockDesc header;  // Everything but variables and ops.
  std::vector<Var> vars;
  std::vector<Op> ops;
};

struct Program {
  proto::ProgramDesc header;  // Everything but blocks.
  std::vector<OpBlock> blocks;
  // Set if it was read from PIR, and is to be written as that.
  std::shared_ptr<const pir::Source> pir;

  OpBlock& top() { return blocks.front(); }
  const OpBlock& top() const { return blocks.front(); }
  // Appends an empty block and returns its index. The top block's parent is -1.
  int AddBlock(int parent);
};

// A program with an empty top block and the Paddle version of `origin`.
Program EmptyProgramLike(const Program& origin);

// "float32", "bfloat16", "int64".
std::string DataTypeName(DataType dtype);
std::optional<DataType> DataTypeNamed(absl::string_view name);
// Zero for what is not an element type.
int DataTypeBytes(DataType dtype);

// Far above any real variable, and low enough that sums of sizes in bytes fit 64 bits.
inline constexpr int64_t kMaxElements = int64_t{1} << 50;

// Nothing if a dimension is unknown, or the product is past kMaxElements.
std::optional<int64_t> ElementCount(std::span<const int64_t> shape);

}  // namespace blockmap
